"""The trainer's weights as the sampler's model."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_rl_lite.models.hf_modules.skeleton import set_tensor
from nemo_rl_lite.worker.dtensor.fsdp import ShardedModel
from nemo_rl_lite.worker.dtensor.groups import Groups
from nemo_rl_lite.worker.dtensor.model import RankModel
from nemo_rl_lite.worker.generation.stage import ParallelGroups
from nemo_rl_lite.worker.ops.attention_context import AttentionContext
from nemo_rl_lite.worker.ops.head import OutputLayer


class GatheredStage:
    """A second set of modules, without FSDP's hooks, whose parameters are the trainer's gathered.

    FSDP would gather in every decode step, which replicas that sample on their own cannot do.
    """

    def __init__(self, model: RankModel, sharded: ShardedModel, groups: Groups) -> None:
        assert dist.group.WORLD
        self.model = model
        self.sharded = sharded
        self.groups = ParallelGroups(tp=groups.tp, pp=groups.alone, ep=groups.alone, stage=dist.group.WORLD)
        self._parameters = {name: nn.Parameter(self._nothing(), requires_grad=False) for name in model.shards}
        for name, parameter in self._parameters.items():
            model.set(name, parameter)
        for name, buffer in sharded.model.skeleton.named_buffers(remove_duplicate=False):
            set_tensor(model.skeleton, name, buffer)

    def gather_weights(self) -> None:
        """All ranks must call this together."""
        for name, parameter in self._parameters.items():
            gathered = self.sharded.gathered(name, self.sharded.rows(name).to(parameter.dtype))
            if not parameter.numel():
                parameter.data = gathered
            elif parameter.data_ptr() != gathered.data_ptr():
                parameter.copy_(gathered)

    def release_weights(self) -> bool:
        if self.model.plan.keeps_cache:
            return False
        for parameter in self._parameters.values():
            parameter.data = self._nothing()
        return True

    def forward(self, tokens: Tensor, context: AttentionContext, received: Tensor | None) -> tuple[Tensor, OutputLayer]:
        return self.model.run_packed(tokens, context), self.model.output_layer()

    def inference_mode(self) -> AbstractContextManager[None]:
        return nullcontext()

    def scratch_buffers(self) -> list[Tensor]:
        return []

    def _nothing(self) -> Tensor:
        plan = self.model.plan
        return torch.empty(0, dtype=getattr(torch, plan.precision), device=plan.device)
