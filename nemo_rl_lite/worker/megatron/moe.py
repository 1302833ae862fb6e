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
from nemo_rl_lite.worker.megatron.compat import ContextCarrier, unrouted_padding_options
from nemo_rl_lite.worker.megatron.grouped_experts import GroupedLinear, GroupedMLP
from nemo_rl_lite.worker.megatron.layers import LayerClasses
from nemo_rl_lite.worker.megatron.router import Router
from nemo_rl_lite.worker.ops.attention_context import AttentionContext
from nemo_rl_lite.worker.ops.collectives import all_gather, local_shard, reduce_scatter
from nemo_rl_lite.worker.ops.device import uses_triton
from nemo_rl_lite.worker.ops.expert_pairs import ExpertMatrices, LoopedPairs, Pairs


def config_options(experts: Experts, fused: bool) -> dict[str, Any]:
    """Returns the MoE fields of Megatron's `TransformerConfig`. `fused` selects Transformer Engine's kernels."""
    return {
        "num_moe_experts": experts.count,
        "moe_router_topk": experts.top_k,
        "moe_router_pre_softmax": True,
        "moe_router_load_balancing_type": "none",
        "moe_ffn_hidden_size": experts.size,
        "moe_shared_expert_intermediate_size": experts.shared_size or None,
        "moe_shared_expert_gate": experts.shared_gate,
        "moe_token_dispatcher_type": "alltoall",
        "moe_grouped_gemm": fused,
        "moe_permute_fusion": fused,
        **unrouted_padding_options(experts.count),
    }


def moe_builder(plan: Plan, classes: LayerClasses) -> Any:
    """Returns what Megatron calls to build an MoE layer."""
    routed: Any = partial(GroupedMLP, plan)
    if plan.groups_experts_in_engine:
        from megatron.core.extensions import transformer_engine as te

        grouped = GroupedMLPSubmodules(
            linear_fc1=te.TEColumnParallelGroupedLinear,
            linear_fc2=te.TERowParallelGroupedLinear,
            activation_func=classes.activation,
        )
        routed = partial(TEGroupedMLP, submodules=grouped)
    shared = MLPSubmodules(
        linear_fc1=classes.column_linear, linear_fc2=classes.row_linear, activation_func=classes.activation
    )
    submodules = MoESubmodules(
        experts=routed, shared_experts=partial(SharedExpertMLP, submodules=shared), router=partial(Router, plan)
    )
    return partial(MoE, plan, submodules=submodules)


class MoE(MoELayer):
    """An MoE layer whose decode step has fixed shapes.

    Megatron's dispatcher waits for the host to learn how many tokens go where, which a CUDA graph cannot hold. So in a
    decode step every rank gathers all tokens of its EP group, computes its local experts' part of each, and the parts
    are summed on their way back.
    """

    def __init__(self, plan: Plan, **options: Any) -> None:
        super().__init__(**options)
        self.grouped_gemm = plan.kernels.grouped_gemm
        for parameter in self.experts.parameters():
            parameter.sequence_parallel = False  # or else Megatron sums different experts' biases' gradients over TP

    def forward(self, hidden: Tensor, *arguments: Any, packed_seq_params: ContextCarrier, **options: Any) -> Any:
        context = packed_seq_params.context
        if not context.is_decode:
            return super().forward(hidden, *arguments, packed_seq_params=packed_seq_params, **options)
        out = self._decode(hidden[:, 0], context)[:, None]
        if self.use_shared_expert:
            out = out + self.shared_experts(hidden)
        return out, None

    def _decode(self, local_tokens: Tensor, context: AttentionContext) -> Tensor:
        group = parallel_state.get_expert_model_parallel_group()
        tokens = all_gather(local_tokens, group)
        local_experts = self.num_local_experts
        first_expert = group.rank() * local_experts
        live = context.token_counts
        assert live is not None
        pairs: Pairs
        if self.grouped_gemm and uses_triton(tokens):
            from nemo_rl_lite.worker.ops.expert_kernels import TritonPairs

            chosen, weights = self.router.select_experts_fused(tokens)
            pairs = TritonPairs(chosen, live, first_expert, local_experts, group.size() * local_experts)
        else:
            _, chosen, weights = self.router.select_experts(tokens)
            pairs = LoopedPairs(chosen, live, first_expert, local_experts)
        context.routes[self.router.moe_index] = local_shard(chosen, group)
        gate_up = self._linear("linear_fc1", pairs, tokens)
        out = self._linear("linear_fc2", pairs, self.experts.activation_func(gate_up))
        return reduce_scatter(pairs.combine(out, weights), group)

    def _linear(self, name: str, pairs: Pairs, inputs: Tensor) -> Tensor:
        layer = getattr(self.experts, name)
        out = pairs.product(inputs, self._matrices[name], self._biases(layer))
        if hasattr(layer, "adapter"):
            out += layer.adapter(inputs, lambda x, stacked: pairs.product(x, ExpertMatrices.stacked(stacked)))
        return out

    @cached_property
    def _matrices(self) -> dict[str, ExpertMatrices]:
        """The experts' weights, first asked for once the optimizer has moved them into its buffers, where they stay."""
        matrices = {}
        for name in ("linear_fc1", "linear_fc2"):
            layer = getattr(self.experts, name)
            if isinstance(layer, GroupedLinear):
                matrices[name] = ExpertMatrices.stacked(layer.weight.data.unflatten(0, (self.num_local_experts, -1)))
            else:
                weights = [getattr(layer, f"weight{expert}").data for expert in range(self.num_local_experts)]
                matrices[name] = ExpertMatrices.separate(weights)
        return matrices

    def _biases(self, layer: Any) -> Tensor | None:
        if not self.config.add_bias_linear:
            return None
        if isinstance(layer, GroupedLinear):
            assert layer.bias is not None
            return layer.bias.view(self.num_local_experts, -1)
        return torch.stack([getattr(layer, f"bias{expert}") for expert in range(self.num_local_experts)])
