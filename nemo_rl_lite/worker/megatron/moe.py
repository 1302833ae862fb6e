"""Megatron's MoE layer, with our router and a path of its own for decoding."""

from functools import cached_property, partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import GroupedMLPSubmodules, TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor

from nemo_rl_lite.models.architecture import Experts
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron.distributed import all_gather, reduce_scatter, uses_triton
from nemo_rl_lite.worker.megatron.grouped_experts import GroupedLinear, GroupedMLP
from nemo_rl_lite.worker.megatron.layers import AttentionContext, LayerClasses
from nemo_rl_lite.worker.megatron.router import Router
from nemo_rl_lite.worker.ops.expert_pairs import ExpertMatrices, LoopedPairs, Pairs


def config_options(experts: Experts, fused: bool) -> dict[str, Any]:
    return {
        "num_moe_experts": experts.count,
        "moe_router_topk": experts.top_k,
        "moe_router_pre_softmax": True,
        "moe_router_load_balancing_type": "none",
        "moe_ffn_hidden_size": experts.size,
        "moe_shared_expert_intermediate_size": experts.shared_size or None,
        "moe_token_dispatcher_type": "alltoall",
        # Our router drops no token. With any capacity set, the dispatcher lets padding go to no expert.
        "moe_expert_capacity_factor": float(experts.count),
        "moe_grouped_gemm": fused,
        "moe_permute_fusion": fused,
    }


def moe_builder(plan: Plan, parts: LayerClasses) -> Any:
    mlp = MLPSubmodules(linear_fc1=parts.column, linear_fc2=parts.row, activation_func=parts.activation)
    routed: Any = partial(GroupedMLP, plan)
    if plan.groups_experts_in_engine:
        from megatron.core.extensions import transformer_engine as te

        grouped = te.TEColumnParallelGroupedLinear, te.TERowParallelGroupedLinear, parts.activation
        routed = partial(TEGroupedMLP, submodules=GroupedMLPSubmodules(*grouped))
    submodules = MoESubmodules(routed, partial(SharedExpertMLP, submodules=mlp), partial(Router, plan))
    return partial(MoE, plan, submodules=submodules)


class MoE(MoELayer):
    """Megatron's dispatcher waits for the host to learn how many tokens go where, which a CUDA graph cannot hold.

    So in a decode step every rank gathers all rows of its EP group, computes its own experts' part of each, and the
    parts are summed on their way back. Every shape is then fixed.
    """

    def __init__(self, plan: Plan, **options: Any) -> None:
        super().__init__(**options)
        self.grouped_gemm = plan.kernels.grouped_gemm
        for parameter in self.experts.parameters():
            parameter.sequence_parallel = False  # or else Megatron sums different experts' biases' gradients over TP

    def forward(self, hidden: Tensor, *arguments: Any, packed_seq_params: AttentionContext, **options: Any) -> Any:
        if not packed_seq_params.decodes:
            return super().forward(hidden, *arguments, packed_seq_params=packed_seq_params, **options)
        out = self._decode(hidden[:, 0], packed_seq_params)[:, None]
        return out + self.shared_experts(hidden) if self.use_shared_expert else out, None

    def _decode(self, own_rows: Tensor, context: AttentionContext) -> Tensor:
        group = parallel_state.get_expert_model_parallel_group()
        rows, count = all_gather(own_rows, group), self.num_local_experts
        assert context.counts is not None
        pairs: Pairs
        if self.grouped_gemm and uses_triton(rows):
            from nemo_rl_lite.worker.ops.expert_kernels import TritonPairs

            chosen, weights = self.router.choose_fused(rows)
            pairs = TritonPairs(chosen, context.counts, group.rank() * count, count, group.size() * count)
        else:
            _, chosen, weights = self.router.choose(rows)
            pairs = LoopedPairs(chosen, context.counts, group.rank() * count, count)
        context.routes[self.router.ordinal] = chosen.chunk(group.size())[group.rank()]
        both = self._linear("linear_fc1", pairs, rows)
        out = self._linear("linear_fc2", pairs, self.experts.activation_func(both))
        return reduce_scatter(pairs.combine(out, weights), group)

    def _linear(self, name: str, pairs: Pairs, inputs: Tensor) -> Tensor:
        layer = getattr(self.experts, name)
        out = pairs.product(inputs, self._matrices[name], self._biases(layer))
        if hasattr(layer, "adapter"):
            out += layer.adapter(inputs, lambda x, stacked: pairs.product(x, ExpertMatrices.stacked(stacked)))
        return out

    @cached_property
    def _matrices(self) -> dict[str, ExpertMatrices]:
        """Asked for once the optimizer has moved the weights into its buffers, where they stay."""
        matrices = {}
        for name in ("linear_fc1", "linear_fc2"):
            layer, count = getattr(self.experts, name), self.num_local_experts
            if isinstance(layer, GroupedLinear):
                matrices[name] = ExpertMatrices.stacked(layer.weight.data.unflatten(0, (count, -1)))
            else:
                matrices[name] = ExpertMatrices.apart([getattr(layer, f"weight{at}").data for at in range(count)])
        return matrices

    def _biases(self, layer: Any) -> Tensor | None:
        if not self.config.add_bias_linear:
            return None
        if isinstance(layer, GroupedLinear):
            assert layer.bias is not None
            return layer.bias.view(self.num_local_experts, -1)
        return torch.stack([getattr(layer, f"bias{at}") for at in range(self.num_local_experts)])
