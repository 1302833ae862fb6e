"""Runs microbatches through the model: for their log-probs, or for a loss and its gradient."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nemo_rl_lite.planning.packing import Microbatch, pack, to_segments
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.losses import HeadNeeds, Loss
from nemo_rl_lite.protocol.types import Sample, SamplingParams
from nemo_rl_lite.worker.backends import Microbatches
from nemo_rl_lite.worker.megatron.model import run_stage
from nemo_rl_lite.worker.megatron.routing import BatchRouting, replay_routes
from nemo_rl_lite.worker.ops.attention import PackedAttentionContext
from nemo_rl_lite.worker.ops.collectives import all_reduce
from nemo_rl_lite.worker.ops.device import to_device
from nemo_rl_lite.worker.ops.head import Head
from nemo_rl_lite.worker.ops.rope import Rope


@dataclass(frozen=True)
class _HeadInputs:
    """A microbatch at the output head. The tensors hold the trained tokens that this CP rank owns."""

    samples: Sequence[Sample]
    head: Head
    hidden: Tensor
    ids: Tensor
    """[tokens, 1 + candidates]: the ids whose log-probs are wanted, with the target first."""
    indices: Tensor
    """Where each token stands among the trained tokens of the whole microbatch."""

    def gather_over_cp(self, owned: Tensor) -> Tensor:
        """Returns the values of all the microbatch's trained tokens, in the samples' order."""
        whole = owned.new_zeros(sum(sample.trained_tokens for sample in self.samples), *owned.shape[1:])
        whole.index_copy_(0, self.indices, owned)
        return all_reduce(whole, parallel_state.get_context_parallel_group())

    def logprobs(self) -> Tensor:
        return self.gather_over_cp(self.head.logprobs(self.hidden, self.ids))

    def values(self) -> dict[str, Tensor]:
        samples = self.samples
        arrays = {}
        for name in samples[0].values:
            arrays[name] = np.concatenate([sample.values[name][sample.mask] for sample in samples])
        arrays["sample"] = np.arange(len(samples)).repeat([sample.trained_tokens for sample in samples])
        return {name: to_device(array, self.hidden.device) for name, array in arrays.items()}


@dataclass(frozen=True)
class _Objective:
    """A loss, with the count that it is divided by."""

    loss: Loss
    denominator: float

    def gradient_and_sums(self, microbatch: _HeadInputs) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the gradient by the hidden states, and the microbatch's sums of the loss and its metrics."""
        needs = HeadNeeds.of(self.loss)
        values = microbatch.values()
        if needs.candidates:
            candidates = values[needs.candidates][microbatch.indices].long()
            microbatch = replace(microbatch, ids=torch.cat([microbatch.ids, candidates], 1))
        # A loss that looks at one token at a time needs no pass over the logits before the gradient's.
        whole_gradient = None if needs.tokenwise else self._grad_logprobs(microbatch.logprobs(), values)

        def grad_logprobs(chunk: slice, logprobs: Tensor) -> Tensor:
            indices = microbatch.indices[chunk]
            if whole_gradient is not None:
                return whole_gradient[indices]
            return self._grad_logprobs(logprobs, {name: value[indices] for name, value in values.items()})

        logprobs, grad_hidden = microbatch.head.logprobs_and_gradient(microbatch.hidden, microbatch.ids, grad_logprobs)
        losses, metrics = self._evaluate(microbatch.gather_over_cp(logprobs), values)
        sums = {name: value.sum(dtype=torch.float64) for name, value in {"loss": losses, **metrics}.items()}
        return grad_hidden, sums

    def _evaluate(self, logprobs: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, Mapping[str, Tensor]]:
        if HeadNeeds.of(self.loss).candidates:
            values = {**values, "candidate_logprobs": logprobs[:, 1:]}
        return self.loss(logprobs[:, 0], values)

    def _grad_logprobs(self, logprobs: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        with torch.enable_grad():
            logprobs = logprobs.detach().requires_grad_()
            losses, _ = self._evaluate(logprobs, values)
            return torch.autograd.grad(losses.sum() / self.denominator, logprobs)[0]


class Trainer:
    """Runs Megatron's pipeline schedule over a DP rank's microbatches."""

    def __init__(self, plan: Plan, model: Any, rope: Rope) -> None:
        """`model` may be wrapped in DDP; `backward` needs that."""
        self.plan = plan
        self.model = model
        self.rope = rope

    @torch.no_grad()
    def logprobs(self, microbatches: Microbatches, sampling: SamplingParams) -> list[np.ndarray]:
        """Returns, for each microbatch, the log-probs of its trained tokens in the samples' order."""
        results: list[Tensor] = []

        def run_head(microbatch: _HeadInputs) -> Tensor:
            results.append(microbatch.logprobs()[:, 0])
            return microbatch.hidden.new_zeros(())

        self._run(microbatches, sampling, run_head, training=False)
        return [result.cpu().numpy() for result in results]

    def backward(
        self, microbatches: Microbatches, sampling: SamplingParams, loss: Loss, denominator: float
    ) -> tuple[dict[str, float], float]:
        """Leaves the gradient of the whole batch in the DDP buffers.

        Returns this DP rank's sums of the metrics, which only the last stage has, and the experts' imbalance.
        """
        plan = self.plan
        routing = BatchRouting(plan, microbatches) if plan.model.experts else None
        objective = _Objective(loss, denominator)
        microbatch_sums: list[dict[str, Tensor]] = []

        def run_head(microbatch: _HeadInputs) -> Tensor:
            if microbatch.samples:
                grad_hidden, sums = objective.gradient_and_sums(microbatch)
                microbatch_sums.append(sums)
            else:
                grad_hidden = torch.zeros_like(microbatch.hidden)
            surrogate = (microbatch.hidden * grad_hidden).sum()  # it has the loss's gradient
            if plan.model.tied_head and plan.layout.pp == 1:
                return surrogate
            # DDP waits for a head with a weight of its own to get a gradient too, so it gets zeros.
            return surrogate + 0 * microbatch.head.weight[0, 0]

        self._run(microbatches, sampling, run_head, training=True, routing=routing)
        totals: Counter[str] = Counter()
        for sums in microbatch_sums:
            totals.update(dict(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True)))
        if routing:
            return dict(totals) | routing.metric_sums(), routing.imbalance()
        return dict(totals), 0.0

    def _run(
        self,
        microbatches: Microbatches,
        sampling: SamplingParams,
        run_head: Callable[[_HeadInputs], Tensor],
        training: bool,
        routing: BatchRouting | None = None,
    ) -> None:
        plan = self.plan
        cp_group = parallel_state.get_context_parallel_group()

        def forward_step(batches: Iterator[Sequence[Sample]], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            samples = next(batches)
            segments = to_segments(samples)
            batch = pack(
                segments,
                plan.padding,
                cp_group.size(),
                cp_group.rank(),
                plan.least_microbatch,
                plan.model.sliding_window,
            )
            context = PackedAttentionContext(batch, self.rope, plan, cp_group)
            replay_routes(plan, batch, context)
            if routing:
                routing.attach_aux_loss(segments, batch, context)
            output = run_stage(model, to_device(batch.tokens, plan.device), context)
            if routing:
                routing.record(samples, batch, context)
            if parallel_state.is_pipeline_last_stage():
                hidden, head_weight = output
                output = run_head(self._head_inputs(samples, batch, sampling, hidden, head_weight))
            return output, lambda objective: (objective, 0, {})

        self.model.train(training)
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(microbatches),
            model=[self.model],
            num_microbatches=len(microbatches),
            seq_length=self.plan.largest_microbatch,
            micro_batch_size=1,
            forward_only=not training,
        )

    def _head_inputs(
        self, samples: Sequence[Sample], batch: Microbatch, sampling: SamplingParams, hidden: Tensor, weight: Tensor
    ) -> _HeadInputs:
        plan = self.plan
        tp_group = parallel_state.get_tensor_model_parallel_group()
        trained_at = to_device(batch.trained_at, plan.device)
        targets = to_device(batch.targets, plan.device)
        target_indices = to_device(batch.target_indices, plan.device)
        # Either way, the backward pass sums the vocabulary shards' parts of the gradient.
        if plan.layout.sp:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        head = Head(weight, sampling, tp_group, plan.head_chunk_tokens, plan.kernels.fused_head)
        return _HeadInputs(samples, head, hidden.index_select(0, trained_at), targets[:, None], target_indices)
