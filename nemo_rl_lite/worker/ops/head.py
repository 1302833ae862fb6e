"""Log-probs of the trained tokens, a chunk at a time across vocabulary shards. All logits never exist at once."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_rl_lite.protocol.types import SamplingParams
from nemo_rl_lite.worker.ops.collectives import all_gather, all_reduce
from nemo_rl_lite.worker.ops.logits import Logits, find_min_logit
from nemo_rl_lite.worker.ops.matmul import accumulate_product, product

type GradLogprobs = Callable[[slice, Tensor], Tensor]
"""From a chunk of the tokens and their log-probs, the loss's derivative by each of those."""
ENTROPY_COPIES = 8
"""The entropy takes float32 copies of the logits, so its chunks are this many times smaller."""


@dataclass(frozen=True)
class OutputLayer:
    """One TP rank's shard of the layer that gives the logits. They are `cap * tanh(scale * linear / cap)`."""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        logits = product(hidden, self.weight.T)
        if self.bias is not None:
            logits += self.bias
        if self.soft_cap:
            return logits.mul_(self.scale / self.soft_cap).tanh_().mul_(self.soft_cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, logits: Tensor) -> Tensor | float | None:
        """Returns the logits' derivative by the linear layer's output, or None if that is 1."""
        if self.soft_cap:
            return (logits / self.soft_cap).square_().neg_().add_(1).mul_(self.scale)
        return None if self.scale == 1 else self.scale

    def backward(self, grad_linear: Tensor, hidden: Tensor) -> Tensor:
        """Returns this shard's part of the hidden states' gradient, and adds the parameters' to their `main_grad`."""
        if self.weight.requires_grad:
            accumulate_product(vars(self.weight)["main_grad"], grad_linear.T, hidden)
        if self.bias is not None and self.bias.requires_grad:
            vars(self.bias)["main_grad"] += grad_linear.sum(0, dtype=torch.float32)
        return product(grad_linear, self.weight)


@dataclass(frozen=True)
class Head:
    """Log-probs from an output layer that the TP ranks share.

    `ids` are [tokens, n]: each token's target, and then any candidates that the loss asks for. Log-probs have the
    same shape, but for one more column if the head is `with_untruncated`, and a last one if it is `with_entropy`.
    """

    layer: OutputLayer
    sampling: SamplingParams
    group: ProcessGroup
    chunk_tokens: int
    fused: bool = True
    with_entropy: bool = False
    with_untruncated: bool = False

    @torch.no_grad()
    def logprobs(self, hidden: Tensor, ids: Tensor) -> Tensor:
        logprobs = self._empty_logprobs(ids)
        for chunk in self._chunks(hidden):
            logprobs[chunk] = self._score(hidden[chunk], ids[chunk])[0]
        return logprobs

    @torch.no_grad()
    def top_logprobs(self, hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Returns each token's likeliest ids and their log-probs. The ranks exchange only their own likeliest."""
        ids = hidden.new_empty(len(hidden), count, dtype=torch.int64)
        logprobs = self._empty_logprobs(ids)
        for chunk in self._chunks(hidden):
            logits = self._logits(self.layer.logits(hidden[chunk]))
            logsumexp = self._logsumexp(logits)
            logits.values[:, max(0, logits.limit) :] = -torch.inf
            local = logits.values.topk(min(count, len(self.layer.weight)))
            best = all_gather(local.values, self.group, dim=1).topk(count)
            ids[chunk] = all_gather(local.indices + self._first_id, self.group, dim=1).gather(1, best.indices)
            logprobs[chunk] = best.values.float() / self.sampling.temperature - logsumexp[:, None]
            del logits
        return ids, logprobs

    @torch.no_grad()
    def logprobs_and_gradient(self, hidden: Tensor, ids: Tensor, grad_logprobs: GradLogprobs) -> tuple[Tensor, Tensor]:
        """Also returns this shard's part of the hidden states' gradient, as `OutputLayer.backward` does."""
        logprobs = self._empty_logprobs(ids)
        grad_hidden = torch.empty_like(hidden)
        for chunk in self._chunks(hidden):
            logprobs[chunk], logits, logsumexp = self._score(hidden[chunk], ids[chunk])
            slope = self.layer.slope(logits.values)  # before the gradient overwrites them
            gradient = grad_logprobs(chunk, logprobs[chunk])
            columns = ids.shape[1]
            further = []
            if self.with_untruncated:
                further.append(self._grad_by_untruncated(logits, ids[chunk], gradient[:, columns : columns + 1]))
            if self.with_entropy:
                further.append(self._grad_by_entropy(logits, logsumexp, logprobs[chunk, -1:], gradient[:, -1:]))
            grad_logits = self._grad_logits(logits, logsumexp, ids[chunk], gradient[:, :columns])
            while further:
                grad_logits += further.pop()
            if slope is not None:
                grad_logits *= slope
            grad_hidden[chunk] = self.layer.backward(grad_logits, hidden[chunk])
            del logits, grad_logits, slope
        return logprobs, grad_hidden

    @property
    def _first_id(self) -> int:
        return self.group.rank() * len(self.layer.weight)

    def _chunks(self, hidden: Tensor) -> list[slice]:
        copies = (ENTROPY_COPIES if self.with_entropy else 1) + self.with_untruncated
        size = max(1, self.chunk_tokens // copies)
        return [slice(start, start + size) for start in range(0, len(hidden), size)]

    def _empty_logprobs(self, ids: Tensor) -> Tensor:
        return ids.new_empty(len(ids), ids.shape[1] + self.with_untruncated + self.with_entropy, dtype=torch.float32)

    def _columns(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a column of this shard for each id, and whether the id is on another rank instead."""
        columns = (ids - self._first_id).clamp(0, len(self.layer.weight) - 1)
        return columns, columns != ids - self._first_id

    def _score(self, hidden: Tensor, ids: Tensor) -> tuple[Tensor, Logits, Tensor]:
        sampling = self.sampling
        values = self.layer.logits(hidden)
        columns, is_elsewhere = self._columns(ids)
        chosen = all_reduce(values.gather(1, columns).float().masked_fill_(is_elsewhere, 0), self.group)
        min_logit = None
        if sampling.truncated:
            min_logit = find_min_logit(all_gather(values, self.group, dim=1), sampling, self.fused)
        if min_logit is not None:
            # Rounding, or an update, may have moved a sampled token out of the top set.
            min_logit = min_logit.minimum(chosen[:, 0])
        logits = self._logits(values, min_logit)
        logsumexp = self._logsumexp(logits)
        logprobs = chosen / sampling.temperature - logsumexp[:, None]
        if self.with_untruncated:
            untruncated = chosen[:, :1] / sampling.temperature - self._logsumexp(self._logits(values))[:, None]
            logprobs = torch.cat([logprobs, untruncated], 1)
        if self.with_entropy:
            every = _all_logprobs(logits, logsumexp)
            entropy = all_reduce(-every.exp().mul_(every).sum(1, keepdim=True), self.group)
            logprobs = torch.cat([logprobs, entropy], 1)
        return logprobs, logits, logsumexp

    def _logits(self, values: Tensor, min_logit: Tensor | None = None) -> Logits:
        sampling = self.sampling
        return Logits(values, sampling.vocab_size - self._first_id, sampling.temperature, min_logit, self.fused)

    def _logsumexp(self, logits: Logits) -> Tensor:
        return all_gather(logits.block_logsumexp().logsumexp(1)[None], self.group).logsumexp(0)

    def _grad_by_untruncated(self, logits: Logits, ids: Tensor, grad_logprobs: Tensor) -> Tensor:
        whole = self._logits(logits.values.clone())  # the gradient may overwrite them
        return self._grad_logits(whole, self._logsumexp(whole), ids[:, :1], grad_logprobs)

    def _grad_by_entropy(self, logits: Logits, logsumexp: Tensor, entropy: Tensor, grad_entropy: Tensor) -> Tensor:
        """The entropy's derivative by a scaled logit is -p (log p + entropy)."""
        every = _all_logprobs(logits, logsumexp)
        return every.exp().mul_(every.add_(entropy)).mul_(-grad_entropy / self.sampling.temperature)

    def _grad_logits(self, logits: Logits, logsumexp: Tensor, ids: Tensor, grad_logprobs: Tensor) -> Tensor:
        if ids.shape[1] == 1:
            return logits.into_gradient(logsumexp, ids[:, 0] - self._first_id, grad_logprobs[:, 0].contiguous())
        # All ids share the softmax's part. Each then adds its own at its column.
        no_target = torch.full_like(ids[:, 0], -1)
        grad_logits = logits.into_gradient(logsumexp, no_target, grad_logprobs.sum(1))
        columns, is_elsewhere = self._columns(ids)
        at_columns = (grad_logprobs / self.sampling.temperature).masked_fill_(is_elsewhere, 0)
        return grad_logits.scatter_add_(1, columns, at_columns.to(grad_logits.dtype))


def _all_logprobs(logits: Logits, logsumexp: Tensor) -> Tensor:
    """They are finite, so that a token with no probability adds 0 to the entropy."""
    return logits.scaled().sub_(logsumexp[:, None]).clamp_(min=-1e30)


@dataclass(frozen=True)
class ScoringHead(Head):
    """A reward model's head, which every TP rank holds whole. Each token's score takes the place of its log-prob."""

    @torch.no_grad()
    def logprobs(self, hidden: Tensor, ids: Tensor) -> Tensor:
        return (hidden.float() * self.layer.weight.float()).sum(1, keepdim=True)

    @torch.no_grad()
    def logprobs_and_gradient(self, hidden: Tensor, ids: Tensor, grad_logprobs: GradLogprobs) -> tuple[Tensor, Tensor]:
        scores = self.logprobs(hidden, ids)
        grad_scores = grad_logprobs(slice(None), scores)
        vars(self.layer.weight)["main_grad"] += (grad_scores * hidden.float()).sum(0)
        if self.group.rank():  # the ranks' parts are summed
            return scores, torch.zeros_like(hidden)
        return scores, (grad_scores * self.layer.weight.float()).to(hidden.dtype)
