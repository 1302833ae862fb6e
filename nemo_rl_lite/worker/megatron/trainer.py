"""Runs microbatches through the model: for their log-probs, or for a loss and its gradient."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nemo_rl_lite.planning.packing import Microbatch, pack, to_segments
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.losses import Loss
from nemo_rl_lite.protocol.types import Sample, SamplingParams
from nemo_rl_lite.worker.backends import Microbatches
from nemo_rl_lite.worker.megatron.model import run_stage
from nemo_rl_lite.worker.megatron.routing import BatchRouting, replay_routes
from nemo_rl_lite.worker.objective import HeadInputs, Objective, ReadHead, added_up, head_for
from nemo_rl_lite.worker.ops.attention import PackedAttentionContext
from nemo_rl_lite.worker.ops.device import to_device
from nemo_rl_lite.worker.ops.head import OutputLayer
from nemo_rl_lite.worker.ops.rope import Rope


class Trainer:
    """Runs Megatron's pipeline schedule over a DP rank's microbatches."""

    def __init__(self, plan: Plan, model: Any, rope: Rope) -> None:
        """`model` may be wrapped in DDP; `backward` needs that."""
        self.plan = plan
        self.model = model
        self.rope = rope

    @torch.no_grad()
    def forward[Result](
        self, microbatches: Microbatches, sampling: SamplingParams, read: ReadHead[Result]
    ) -> list[Result]:
        """Returns what `read` gives for each microbatch, on the last stage."""
        results: list[Result] = []

        def run_head(microbatch: HeadInputs) -> Tensor:
            results.append(read(microbatch))
            return microbatch.hidden.new_zeros(())

        self._run(microbatches, sampling, run_head, training=False)
        return results

    def backward(
        self, microbatches: Microbatches, sampling: SamplingParams, loss: Loss, denominator: float
    ) -> tuple[dict[str, float], float]:
        """Leaves the gradient of the whole batch in the DDP buffers.

        Returns this DP rank's sums of the metrics, which only the last stage has, and the experts' imbalance.
        """
        plan = self.plan
        routing = BatchRouting(plan, microbatches) if plan.model.experts else None
        objective = Objective(loss, denominator)
        microbatch_sums: list[dict[str, Tensor]] = []

        def run_head(microbatch: HeadInputs) -> Tensor:
            if microbatch.samples:
                grad_hidden, sums = objective.gradient_and_sums(microbatch)
                microbatch_sums.append(sums)
            else:
                grad_hidden = torch.zeros_like(microbatch.hidden)
            surrogate = (microbatch.hidden * grad_hidden).sum()  # it has the loss's gradient
            if plan.model.tied_head and plan.layout.pp == 1:
                return surrogate
            # DDP waits for a head with a weight of its own to get a gradient too, so it gets zeros.
            return surrogate + 0 * microbatch.head.layer.weight[0, 0]

        self._run(microbatches, sampling, run_head, training=True, routing=routing)
        totals = added_up(microbatch_sums)
        if routing:
            return totals | routing.metric_sums(), routing.imbalance()
        return totals, 0.0

    def _run(
        self,
        microbatches: Microbatches,
        sampling: SamplingParams,
        run_head: Callable[[HeadInputs], Tensor],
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
    ) -> HeadInputs:
        plan = self.plan
        tp_group = parallel_state.get_tensor_model_parallel_group()
        # Either way, the backward pass sums the vocabulary shards' parts of the gradient.
        if plan.layout.sp:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        head = head_for(plan, OutputLayer(weight), sampling, tp_group)
        return HeadInputs.of(samples, batch, head, hidden, parallel_state.get_context_parallel_group())
