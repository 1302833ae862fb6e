"""Runs microbatches through the model: for their log-probs, or for a loss and its gradient."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nemo_rl_lite.planning.packing import Microbatch, pack, to_segments
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.types import Loss, Sample, SamplingParams
from nemo_rl_lite.worker.megatron.model import run_stage
from nemo_rl_lite.worker.megatron.routing import BatchRouting, replay
from nemo_rl_lite.worker.ops.attention import PackedAttentionContext
from nemo_rl_lite.worker.ops.attention_kernels import to_device
from nemo_rl_lite.worker.ops.collectives import all_reduce
from nemo_rl_lite.worker.ops.head import Head
from nemo_rl_lite.worker.ops.rope import Rope

type Microbatches = Sequence[Sequence[Sample]]


@dataclass(frozen=True)
class _Forward:
    """A microbatch at the output head. The tensors hold the trained tokens that this CP rank owns."""

    samples: Sequence[Sample]
    head: Head
    hidden: Tensor
    targets: Tensor
    places: Tensor

    def whole(self, owned: Tensor) -> Tensor:
        """From all CP ranks, in the samples' order."""
        whole = owned.new_zeros(sum(sample.trained_tokens for sample in self.samples))
        whole.index_copy_(0, self.places, owned)
        return all_reduce(whole, parallel_state.get_context_parallel_group())

    def logprobs(self) -> Tensor:
        return self.whole(self.head.logprobs(self.hidden, self.targets))

    def values(self) -> dict[str, Tensor]:
        samples = self.samples
        arrays = {name: np.concatenate([one.values[name][one.mask] for one in samples]) for name in samples[0].values}
        arrays["sample"] = np.arange(len(samples)).repeat([sample.trained_tokens for sample in samples])
        return {name: to_device(array, self.hidden.device) for name, array in arrays.items()}


class Trainer:
    def __init__(self, plan: Plan, model: Any, rope: Rope) -> None:
        """`model` may be wrapped in DDP; `backward` needs that."""
        self.plan, self.model, self.rope = plan, model, rope

    @torch.no_grad()
    def logprobs(self, microbatches: Microbatches, distribution: SamplingParams) -> list[np.ndarray]:
        """For each microbatch, those of its trained tokens in the samples' order."""
        results: list[Tensor] = []

        def finish(forward: _Forward) -> Tensor:
            results.append(forward.logprobs())
            return forward.hidden.new_zeros(())

        self._run(microbatches, distribution, finish, training=False)
        return [result.cpu().numpy() for result in results]

    def backward(
        self, microbatches: Microbatches, distribution: SamplingParams, loss: Loss, denominator: float
    ) -> tuple[dict[str, float], float]:
        """Leaves the gradient of the whole batch in the DDP buffers.

        Returns this DP rank's sums of the figures, which only the last stage has, and the experts' imbalance.
        """
        routing = BatchRouting(self.plan, microbatches) if self.plan.model.experts else None
        sums: Counter[str] = Counter()
        figures: list[Mapping[str, Tensor]] = []

        def slopes_of(logprobs: Tensor, values: Mapping[str, Tensor]) -> Tensor:
            with torch.enable_grad():
                logprobs = logprobs.detach().requires_grad_()
                return torch.autograd.grad(loss(logprobs, values)[0].sum() / denominator, logprobs)[0]

        def finish(forward: _Forward) -> Tensor:
            head, hidden = forward.head, forward.hidden
            gradient = torch.zeros_like(hidden)
            if forward.samples:
                values = forward.values()
                # A loss that looks at one token at a time needs no pass over the logits before the gradient's.
                known = None if getattr(loss, "tokenwise", False) else slopes_of(forward.logprobs(), values)

                def slopes(chunk: slice, logprobs: Tensor) -> Tensor:
                    at = forward.places[chunk]
                    if known is not None:
                        return known[at]
                    return slopes_of(logprobs, {name: value[at] for name, value in values.items()})

                logprobs, gradient = head.logprobs_and_gradient(hidden, forward.targets, slopes)
                losses, others = loss(forward.whole(logprobs), values)
                figures.append({name: x.sum(dtype=torch.float64) for name, x in {"loss": losses, **others}.items()})
            # This has the loss's gradient. DDP waits for a head of its own to get one too, so it gets zeros.
            objective = (hidden * gradient).sum()
            return (
                objective
                if self.plan.model.tied_head and self.plan.layout.pp == 1
                else objective + 0 * head.weight[0, 0]
            )

        self._run(microbatches, distribution, finish, training=True, routing=routing)
        for of_microbatch in figures:
            sums.update(dict(zip(of_microbatch, torch.stack([*of_microbatch.values()]).tolist(), strict=True)))
        return (dict(sums) | routing.figures(), routing.imbalance()) if routing else (dict(sums), 0.0)

    def _run(
        self,
        microbatches: Microbatches,
        distribution: SamplingParams,
        finish: Callable[[_Forward], Tensor],
        training: bool,
        routing: BatchRouting | None = None,
    ) -> None:
        plan, cp = self.plan, parallel_state.get_context_parallel_group()

        def step(batches: Iterator[Sequence[Sample]], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            samples = next(batches)
            share = cp.size(), cp.rank(), plan.least_microbatch, plan.model.sliding_window
            segments = to_segments(samples)
            batch = pack(segments, plan.padding, *share)
            context = PackedAttentionContext(batch, self.rope, plan, cp)
            replay(plan, batch, context)
            if routing:
                routing.balance(segments, batch, context)
            output = run_stage(model, to_device(batch.tokens, plan.device), context)
            if routing:
                routing.add(samples, batch, context)
            if parallel_state.is_pipeline_last_stage():
                output = finish(self._at_the_head(samples, batch, distribution, *output))
            return output, lambda objective: (objective, 0, {})

        self.model.train(training)
        get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=iter(microbatches),
            model=[self.model],
            num_microbatches=len(microbatches),
            seq_length=self.plan.largest_microbatch,
            micro_batch_size=1,
            forward_only=not training,
        )

    def _at_the_head(
        self, samples: Sequence[Sample], batch: Microbatch, distribution: SamplingParams, hidden: Tensor, weight: Tensor
    ) -> _Forward:
        plan, tp = self.plan, parallel_state.get_tensor_model_parallel_group()
        trained_at, targets, places = (
            to_device(x, plan.device) for x in (batch.trained_at, batch.targets, batch.target_indices)
        )
        # Either way, the backward pass sums the vocabulary shards' parts of the gradient.
        if plan.layout.sp:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        head = Head(weight, distribution, tp, plan.head_chunk_tokens, plan.kernels.fused_head)
        return _Forward(samples, head, hidden.index_select(0, trained_at), targets, places)
