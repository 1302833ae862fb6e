"""From a microbatch's hidden states to its log-probs, its loss and their gradient, for any backend."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_rl_lite.planning.packing import Microbatch, Rows
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.losses import HeadNeeds, Loss
from nemo_rl_lite.protocol.types import Sample, SamplingParams
from nemo_rl_lite.worker.ops.collectives import all_reduce
from nemo_rl_lite.worker.ops.device import to_device
from nemo_rl_lite.worker.ops.head import Head, OutputLayer, ScoringHead

type ReadHead[Result] = Callable[["HeadInputs"], Result]
"""What a pass without a gradient takes from each microbatch."""


def head_for(plan: Plan, layer: OutputLayer, sampling: SamplingParams, tp_group: ProcessGroup) -> Head:
    head_class = ScoringHead if plan.model.score_head else Head
    return head_class(layer, sampling, tp_group, plan.head_chunk_tokens, plan.kernels.fused_head)


@dataclass(frozen=True)
class HeadInputs:
    """A microbatch at the output head. The tensors hold the trained tokens that this CP rank owns."""

    samples: Sequence[Sample]
    head: Head
    hidden: Tensor
    ids: Tensor
    """[tokens, 1 + candidates]: the ids whose log-probs are wanted, with the target first."""
    indices: Tensor
    """Where each token stands among the trained tokens of the whole microbatch."""
    cp_group: ProcessGroup

    @classmethod
    def of(
        cls, samples: Sequence[Sample], batch: Microbatch | Rows, head: Head, hidden: Tensor, cp_group: ProcessGroup
    ) -> "HeadInputs":
        """`hidden` is of all this CP rank's tokens."""
        trained = hidden.index_select(0, to_device(batch.trained_at, hidden.device))
        targets = to_device(batch.targets, hidden.device)
        return cls(samples, head, trained, targets[:, None], to_device(batch.target_indices, hidden.device), cp_group)

    def gather_over_cp(self, owned: Tensor) -> Tensor:
        """Returns the values of all the microbatch's trained tokens, in the samples' order."""
        whole = owned.new_zeros(sum(sample.trained_tokens for sample in self.samples), *owned.shape[1:])
        whole.index_copy_(0, self.indices, owned)
        return all_reduce(whole, self.cp_group)

    def logprobs(self) -> Tensor:
        return self.gather_over_cp(self.head.logprobs(self.hidden, self.ids))

    def target_logprobs(self) -> Tensor:
        return self.logprobs()[:, 0]

    def top_logprobs(self, count: int) -> tuple[Tensor, Tensor]:
        ids, logprobs = self.head.top_logprobs(self.hidden, count)
        return self.gather_over_cp(ids.int()), self.gather_over_cp(logprobs)

    def values(self) -> dict[str, Tensor]:
        samples = self.samples
        arrays = {}
        for name in samples[0].values:
            arrays[name] = np.concatenate([sample.values[name][sample.mask] for sample in samples])
        arrays["sample"] = np.arange(len(samples)).repeat([sample.trained_tokens for sample in samples])
        return {name: to_device(array, self.hidden.device) for name, array in arrays.items()}


@dataclass(frozen=True)
class Objective:
    """A loss, with the count that it is divided by."""

    loss: Loss
    denominator: float

    def gradient_and_sums(self, microbatch: HeadInputs) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the gradient by the hidden states, and the microbatch's sums of the loss and its metrics."""
        needs = HeadNeeds.of(self.loss)
        values = microbatch.values()
        microbatch = self._as_needed(microbatch, values)
        # A loss that looks at one token at a time needs no pass over the logits before the gradient's.
        whole_gradient = None if needs.tokenwise else self._grad_logprobs(microbatch.logprobs(), values)

        def grad_logprobs(chunk: slice, logprobs: Tensor) -> Tensor:
            indices = microbatch.indices[chunk]
            if whole_gradient is not None:
                return whole_gradient[indices]
            return self._grad_logprobs(logprobs, {name: value[indices] for name, value in values.items()})

        logprobs, grad_hidden = microbatch.head.logprobs_and_gradient(microbatch.hidden, microbatch.ids, grad_logprobs)
        return grad_hidden, self._sums(microbatch.gather_over_cp(logprobs), values)

    def sums(self, microbatch: HeadInputs) -> dict[str, Tensor]:
        """Returns the same sums, without the gradient. A microbatch with no samples has none."""
        if not microbatch.samples:
            return {}
        values = microbatch.values()
        return self._sums(self._as_needed(microbatch, values).logprobs(), values)

    def _as_needed(self, microbatch: HeadInputs, values: Mapping[str, Tensor]) -> HeadInputs:
        needs = HeadNeeds.of(self.loss)
        if needs.candidates:
            candidates = values[needs.candidates][microbatch.indices].long()
            microbatch = replace(microbatch, ids=torch.cat([microbatch.ids, candidates], 1))
        head = replace(microbatch.head, with_entropy=needs.entropy, with_untruncated=needs.untruncated)
        return replace(microbatch, head=head)

    def _sums(self, logprobs: Tensor, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        losses, metrics = self._evaluate(logprobs, values)
        return {name: value.sum(dtype=torch.float64) for name, value in {"loss": losses, **metrics}.items()}

    def _evaluate(self, logprobs: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, Mapping[str, Tensor]]:
        needs = HeadNeeds.of(self.loss)
        if needs.entropy:
            values = {**values, "entropy": logprobs[:, -1]}
            logprobs = logprobs[:, :-1]
        if needs.untruncated:
            values = {**values, "untruncated_logprobs": logprobs[:, -1]}
            logprobs = logprobs[:, :-1]
        if needs.candidates:
            values = {**values, "candidate_logprobs": logprobs[:, 1:]}
        return self.loss(logprobs[:, 0], values)

    def _grad_logprobs(self, logprobs: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        with torch.enable_grad():
            logprobs = logprobs.detach().requires_grad_()
            losses, _ = self._evaluate(logprobs, values)
            return torch.autograd.grad(losses.sum() / self.denominator, logprobs)[0]


def added_up(microbatch_sums: Iterable[Mapping[str, Tensor]]) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for sums in filter(None, microbatch_sums):
        totals.update(dict(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True)))
    return dict(totals)
