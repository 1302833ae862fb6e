"""Logits become probabilities here, for the sampler and the trainer alike.

A row's distribution is the softmax of `logits / temperature` over the first `limit` columns, among the logits that
reach the row's `min_logit`. Top-k and top-p set the floor, so tied logits are kept or dropped together.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl_lite.planning.layout import VOCAB_BLOCK
from nemo_rl_lite.protocol.types import SamplingParams
from nemo_rl_lite.worker.ops.device import uses_triton


@dataclass(frozen=True)
class Logits:
    values: Tensor
    """[rows, whole blocks of the vocabulary]"""
    limit: int
    temperature: float
    min_logit: Tensor | None = None
    fused: bool = True
    """Whether to use the Triton kernels, where they can run."""

    def scaled(self, columns: Tensor | None = None) -> Tensor:
        """In float32, and minus infinity where there is no probability."""
        values = self.values if columns is None else self.values.gather(1, columns)
        scaled = values.float() / self.temperature
        if self.min_logit is not None:
            scaled.masked_fill_(values < self.min_logit[:, None], -torch.inf)
        if columns is None:
            scaled[:, max(0, self.limit) :] = -torch.inf
            return scaled
        return scaled.masked_fill_(columns >= self.limit, -torch.inf)

    def block_logsumexp(self) -> Tensor:
        if self.fused and uses_triton(self.values):
            from nemo_rl_lite.worker.ops import logits_kernels

            return logits_kernels.block_logsumexp(self.values, self.limit, self.temperature, self.min_logit)
        blocks = self.scaled().unflatten(1, (-1, VOCAB_BLOCK))
        top = blocks.amax(2).clamp_(min=-1e30)
        return blocks.sub_(top[..., None]).exp_().sum(2).log_().add_(top)

    def into_gradient(self, logsumexp: Tensor, targets: Tensor, grad_logprobs: Tensor) -> Tensor:
        """The gradient of `sum(slopes * the targets' log-probs)`. It may overwrite the logits.

        A target outside the columns is on another rank.
        """
        if self.fused and uses_triton(self.values):
            from nemo_rl_lite.worker.ops import logits_kernels

            arguments = self.limit, self.temperature, self.min_logit, logsumexp, targets, grad_logprobs
            return logits_kernels.into_gradient(self.values, *arguments)
        grad_logprobs, columns = grad_logprobs[:, None] / self.temperature, targets.clamp(0, self.values.shape[1] - 1)
        gradient = self.scaled().sub_(logsumexp[:, None]).exp_().mul_(-grad_logprobs)
        return gradient.scatter_add_(1, columns[:, None], grad_logprobs * (columns == targets)[:, None]).to(
            self.values.dtype
        )


def find_min_logit(logits: Tensor, distribution: SamplingParams, fused: bool = True) -> Tensor | None:
    """The least logit that top-k and then top-p keep, from the whole vocabulary's."""
    if not distribution.truncated:
        return None
    top_k = min(distribution.top_k or distribution.vocab_size, distribution.vocab_size)
    if fused and uses_triton(logits):
        from nemo_rl_lite.worker.ops import logits_kernels

        return logits_kernels.find_min_logit(
            logits, distribution.vocab_size, distribution.temperature, top_k, distribution.top_p
        )
    logits = logits[:, : distribution.vocab_size].float()
    min_logit = logits.topk(top_k, sorted=False).values.amin(1) if distribution.top_k else logits.amin(1)
    if distribution.top_p == 1:
        return min_logit
    total = (
        Logits(logits, distribution.vocab_size, distribution.temperature, min_logit).scaled().logsumexp(1, keepdim=True)
    )
    # Most rows' mass lies in a few tokens, and sorting them all would cost more than the model.
    count = min(256, top_k)
    while True:
        top = logits.topk(count).values
        short = ((top / distribution.temperature - total).exp().cumsum(1) < distribution.top_p).sum(1, keepdim=True)
        if count == top_k or short.max() < count:
            return top.gather(1, short.clamp(max=count - 1))[:, 0]
        count = min(16 * count, top_k)
