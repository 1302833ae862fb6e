"""Logits become probabilities here, for the sampler and the trainer alike.

A token's distribution is the softmax of `logits / temperature` over the first `limit` columns, among the logits that
reach its `min_logit`. Top-k and top-p only set that threshold, so tied logits are kept or dropped together.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl_lite.planning.layout import VOCAB_BLOCK
from nemo_rl_lite.protocol.types import SamplingParams
from nemo_rl_lite.worker.ops.device import uses_triton


@dataclass(frozen=True)
class Logits:
    """Some tokens' logits over the vocabulary or a shard of it, with all that turns them into probabilities."""

    values: Tensor
    """[tokens, whole blocks of the vocabulary]"""
    limit: int
    temperature: float
    min_logit: Tensor | None = None
    fused: bool = True
    """Whether to use the Triton kernels, where they can run."""

    def scaled(self, columns: Tensor | None = None) -> Tensor:
        """Returns the logits over the temperature in float32, with minus infinity where there is no probability."""
        values = self.values if columns is None else self.values.gather(1, columns)
        scaled = values.float() / self.temperature
        if self.min_logit is not None:
            scaled.masked_fill_(values < self.min_logit[:, None], -torch.inf)
        if columns is None:
            scaled[:, max(0, self.limit) :] = -torch.inf
            return scaled
        return scaled.masked_fill_(columns >= self.limit, -torch.inf)

    def block_logsumexp(self) -> Tensor:
        """Returns the log-sum-exp of the scaled logits in each block of the vocabulary, as [tokens, blocks]."""
        if self.fused and uses_triton(self.values):
            from nemo_rl_lite.worker.ops import logits_kernels

            return logits_kernels.block_logsumexp(self.values, self.limit, self.temperature, self.min_logit)
        blocks = self.scaled().unflatten(1, (-1, VOCAB_BLOCK))
        max_logit = blocks.amax(2).clamp_(min=-1e30)
        return blocks.sub_(max_logit[..., None]).exp_().sum(2).log_().add_(max_logit)

    def into_gradient(self, logsumexp: Tensor, targets: Tensor, grad_logprobs: Tensor) -> Tensor:
        """Returns the gradient of `sum(grad_logprobs * the targets' log-probs)`. It may overwrite the logits.

        A target outside the columns is on another rank.
        """
        if self.fused and uses_triton(self.values):
            from nemo_rl_lite.worker.ops import logits_kernels

            return logits_kernels.into_gradient(
                self.values, self.limit, self.temperature, self.min_logit, logsumexp, targets, grad_logprobs
            )
        grad_scaled = grad_logprobs[:, None] / self.temperature
        columns = targets.clamp(0, self.values.shape[1] - 1)
        is_local = columns == targets
        gradient = self.scaled().sub_(logsumexp[:, None]).exp_().mul_(-grad_scaled)
        gradient.scatter_add_(1, columns[:, None], grad_scaled * is_local[:, None])
        return gradient.to(self.values.dtype)


def find_min_logit(logits: Tensor, sampling: SamplingParams, fused: bool = True) -> Tensor | None:
    """Returns the least logit that top-k and then top-p keep, from logits of [tokens, whole vocabulary]."""
    if not sampling.truncated:
        return None
    top_k = min(sampling.top_k or sampling.vocab_size, sampling.vocab_size)
    if fused and uses_triton(logits):
        from nemo_rl_lite.worker.ops import logits_kernels

        return logits_kernels.find_min_logit(logits, sampling.vocab_size, sampling.temperature, top_k, sampling.top_p)
    logits = logits[:, : sampling.vocab_size].float()
    min_logit = logits.topk(top_k, sorted=False).values.amin(1) if sampling.top_k else logits.amin(1)
    if sampling.top_p == 1:
        return min_logit
    logsumexp = Logits(logits, sampling.vocab_size, sampling.temperature, min_logit).scaled().logsumexp(1, keepdim=True)
    # Most distributions' mass lies in a few tokens, and sorting them all would cost more than the model.
    count = min(256, top_k)
    while True:
        largest = logits.topk(count).values
        cumulative = (largest / sampling.temperature - logsumexp).exp().cumsum(1)
        last_kept = (cumulative < sampling.top_p).sum(1, keepdim=True)
        if count == top_k or last_kept.max() < count:
            return largest.gather(1, last_kept.clamp(max=count - 1))[:, 0]
        count = min(16 * count, top_k)
