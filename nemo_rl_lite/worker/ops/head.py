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

type Slopes = Callable[[slice, Tensor], Tensor]
"""From some of the tokens and their log-probs, the loss's derivative by each."""


@dataclass(frozen=True)
class Head:
    weight: Tensor
    distribution: SamplingParams
    group: ProcessGroup
    chunk_tokens: int
    fused: bool = True

    @torch.no_grad()
    def logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        result = hidden.new_empty(len(hidden), dtype=torch.float32)
        for chunk in self._chunks(hidden):
            result[chunk] = self._score(hidden[chunk], targets[chunk])[0]
        return result

    @torch.no_grad()
    def logprobs_and_gradient(self, hidden: Tensor, targets: Tensor, grad_logprobs: Slopes) -> tuple[Tensor, Tensor]:
        """Also this shard's part of the hidden states' gradient. The weight's is added to its `main_grad`."""
        result, hidden_gradient = hidden.new_empty(len(hidden), dtype=torch.float32), torch.empty_like(hidden)
        for chunk in self._chunks(hidden):
            result[chunk], logits, logsumexp = self._score(hidden[chunk], targets[chunk])
            gradient = logits.into_gradient(
                logsumexp, targets[chunk] - self._first, grad_logprobs(chunk, result[chunk])
            )
            hidden_gradient[chunk] = product(gradient, self.weight)
            if self.weight.requires_grad:
                accumulate_product(vars(self.weight)["main_grad"], gradient.T, hidden[chunk])
            del logits, gradient
        return result, hidden_gradient

    @property
    def _first(self) -> int:
        return self.group.rank() * len(self.weight)

    def _chunks(self, hidden: Tensor) -> list[slice]:
        return [slice(start, start + self.chunk_tokens) for start in range(0, len(hidden), self.chunk_tokens)]

    def _score(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Logits, Tensor]:
        values, distribution = product(hidden, self.weight.T), self.distribution
        columns = (targets - self._first).clamp(0, len(self.weight) - 1)
        chosen = values.gather(1, columns[:, None])[:, 0].float()
        chosen = all_reduce(chosen.masked_fill_(columns != targets - self._first, 0), self.group)
        min_logit = None
        if distribution.truncated:
            min_logit = find_min_logit(all_gather(values, self.group, dim=1), distribution, self.fused)
        if min_logit is not None:
            min_logit = min_logit.minimum(
                chosen
            )  # rounding, or an update, may have moved a sampled token out of the top set
        logits = Logits(values, distribution.vocab_size - self._first, distribution.temperature, min_logit, self.fused)
        logsumexp = all_gather(logits.block_logsumexp().logsumexp(1)[None], self.group).logsumexp(0)
        return chosen / distribution.temperature - logsumexp, logits, logsumexp
