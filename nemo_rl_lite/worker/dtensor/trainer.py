"""Runs microbatches through the sharded model: for their log-probs, or for a loss and its gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nemo_rl_lite.planning.packing import Microbatch, Rows, pack, pad_rows, to_segments
from nemo_rl_lite.protocol.types import Sample, SamplingParams
from nemo_rl_lite.worker.backends import Microbatches
from nemo_rl_lite.worker.dtensor.fsdp import ShardedModel
from nemo_rl_lite.worker.dtensor.groups import Groups
from nemo_rl_lite.worker.objective import HeadInputs, Objective, ReadHead, added_up, head_for
from nemo_rl_lite.worker.ops.attention import PackedAttentionContext
from nemo_rl_lite.worker.ops.collectives import all_reduce
from nemo_rl_lite.worker.ops.device import to_device
from nemo_rl_lite.worker.ops.rope import Rope


class Trainer:
    """All ranks run the same number of microbatches, since FSDP gathers the weights in each."""

    def __init__(self, sharded: ShardedModel, groups: Groups, rope: Rope) -> None:
        self.plan = sharded.plan
        self.sharded = sharded
        self.groups = groups
        self.rope = rope

    @torch.no_grad()
    def forward[Result](
        self, microbatches: Microbatches, sampling: SamplingParams, read: ReadHead[Result]
    ) -> list[Result]:
        with self.sharded.passes():
            return [read(self._head_inputs(samples, sampling)) for samples in microbatches]

    def backward(self, microbatches: Microbatches, sampling: SamplingParams, objective: Objective) -> dict[str, float]:
        """Leaves the gradient of the whole batch in the sharded parameters. Returns this DP rank's sums."""
        microbatch_sums = []
        self.sharded.drop_gradients()
        with self.sharded.passes():
            for index, samples in enumerate(microbatches):
                self.sharded.start_microbatch(is_last=index == len(microbatches) - 1)
                microbatch_sums.append(self._backward(self._head_inputs(samples, sampling), objective))
        self.sharded.sum_partial_gradients()
        return added_up(microbatch_sums)

    def _backward(self, inputs: HeadInputs, objective: Objective) -> dict[str, Tensor]:
        """The head computes its gradients a chunk at a time, and autograd takes them from there to FSDP."""
        layer = inputs.head.layer
        trained = [tensor for tensor in (layer.weight, layer.bias) if tensor is not None and tensor.requires_grad]
        for tensor in trained:
            vars(tensor)["main_grad"] = torch.zeros_like(tensor, dtype=torch.float32)
        sums: dict[str, Tensor] = {}
        grad_hidden = torch.zeros_like(inputs.hidden)
        if inputs.samples:
            grad_hidden, sums = objective.gradient_and_sums(inputs)
        gradients = [vars(tensor).pop("main_grad").to(tensor.dtype) for tensor in trained]
        torch.autograd.backward([inputs.hidden, *trained], [all_reduce(grad_hidden, self.groups.tp), *gradients])
        return sums

    def _head_inputs(self, samples: Sequence[Sample], sampling: SamplingParams) -> HeadInputs:
        plan = self.plan
        model = self.sharded.model
        cp_group = self.groups.cp
        batch: Microbatch | Rows
        if plan.packs:
            window = plan.model.sliding_window
            batch = pack(
                to_segments(samples), plan.padding, cp_group.size(), cp_group.rank(), plan.least_microbatch, window
            )
            context = PackedAttentionContext(batch, self.rope, plan, cp_group)
            hidden = model.run_packed(to_device(batch.tokens, plan.device), context)
        else:
            batch = pad_rows(samples, plan.padding, plan.least_row, plan.max_length)
            hidden = model.root(to_device(batch.tokens, plan.device)).flatten(0, 1)
        head = head_for(plan, model.output_layer(), sampling, self.groups.tp)
        return HeadInputs.of(samples, batch, head, hidden, cp_group)
