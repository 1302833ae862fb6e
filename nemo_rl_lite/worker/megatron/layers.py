"""The parts that we put into Megatron's layers, and the choice between Transformer Engine's and Megatron's own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor

from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron.distributed import uses_triton

CLAMPED_GATE_SCALE = 1.702
"""With it, gpt-oss's sigmoid gate approximates a GELU."""


def own_layers(plan: Plan) -> range:
    return plan.layout.stages(plan.model.layers)[parallel_state.get_pipeline_model_parallel_rank()]


class AttentionContext(PackedSeqParams):
    """Travels through the model as its `packed_seq_params`, and does the attention of every layer.

    It is an argument and never a global, because recompute runs attention again in the backward pass.
    """

    decodes = False
    takes_projection = False
    """Whether `attend_to_projection` stands in for Megatron's steps between the two linear layers."""
    rotate: Callable[[Tensor], Tensor]

    def __init__(self, counts: Tensor | None = None) -> None:
        """`counts` are `Microbatch.counts`, for the routers."""
        super().__init__(qkv_format="thd")
        self.counts = counts
        self.routes: dict[int, Tensor] = {}
        """For each layer with experts, counted among those alone: the experts that this rank's tokens chose."""
        self.replayed: Tensor | None = None
        """The experts that this rank's tokens must take, as [tokens, layers with experts, top k]."""
        self.balance: Callable[[int, Tensor, Tensor], Tensor] | None = None
        """From a layer, its router's scores and the chosen experts: that layer's weighted load-balancing loss."""

    def attend(self, slot: "CoreAttention", query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Tensors are [tokens, heads, head size], before RoPE."""
        raise NotImplementedError

    def attend_to_projection(self, slot: "CoreAttention", qkv: Tensor, norms: tuple[Tensor, Tensor] | None) -> Tensor:
        """`qkv` is [tokens, KV heads, their queries + 2, head size]. `norms` weigh queries and keys, if any do."""
        raise NotImplementedError

    def observe(self, slot: "CoreAttention", *planes: Tensor) -> None:
        """The sampler's prefill fills its cache here."""


class CoreAttention(torch.nn.Module):
    """Fills Megatron's `core_attention`."""

    def __init__(self, plan: Plan, config: TransformerConfig, layer_number: int, **_: object) -> None:
        super().__init__()
        model, layer = plan.model, (layer_number - 1) // 2
        self.index, self.is_latent = own_layers(plan).index(layer), model.latent is not None
        self.window = model.sliding_window if layer in model.windowed_layers else None
        self.sinks = None
        if model.sinks:
            self.sinks = torch.nn.Parameter(torch.empty(model.heads // plan.layout.tp, dtype=config.params_dtype))
            tensor_parallel.set_tensor_model_parallel_attributes(self.sinks, True, 0, 1)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *_: object, packed_seq_params: AttentionContext, **__: object
    ) -> Tensor:
        return packed_seq_params.attend(self, q, k, v)


class Attention(SelfAttention):
    """Megatron's, with a short cut for decoding, where each of its copies and norms would be one more kernel."""

    def forward(self, hidden: Tensor, *arguments: Any, packed_seq_params: AttentionContext, **options: Any) -> Any:
        splits_kv_heads = self.config.num_query_groups < self.world_size
        if splits_kv_heads or not packed_seq_params.takes_projection:
            return super().forward(hidden, *arguments, packed_seq_params=packed_seq_params, **options)
        qkv, _ = self.linear_qkv(hidden)
        qkv = qkv.view(len(qkv), self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head)
        norms = (self.q_layernorm.weight, self.k_layernorm.weight) if self.config.qk_layernorm else None
        out = packed_seq_params.attend_to_projection(self.core_attention, qkv, norms)
        return self.linear_proj(out.view(len(out), 1, -1))


class SwiGLU(torch.nn.Module):
    """Takes the gate and the linear half side by side. With a `clamp` it is gpt-oss's variant."""

    def __init__(self, clamp: float | None, fused: bool, **_: object) -> None:
        super().__init__()
        self.clamp, self.fused = clamp, fused

    def forward(self, both: Tensor) -> Tensor:
        if self.fused and uses_triton(both):
            from nemo_rl_lite.worker.ops import layer_kernels

            return layer_kernels.SwiGLU.apply(both, self.clamp, CLAMPED_GATE_SCALE if self.clamp else 1.0)
        gate, linear = both.chunk(2, -1)
        if not self.clamp:
            return torch.nn.functional.silu(gate) * linear
        gate = gate.clamp(max=self.clamp)
        return gate * (CLAMPED_GATE_SCALE * gate).sigmoid() * (linear.clamp(-self.clamp, self.clamp) + 1)


@dataclass(frozen=True)
class LayerClasses:
    norm: Any
    column: Any
    row: Any
    activation: Any
    pre_norm: Any
    normed_column: Any
    """With `pre_norm` before it. Transformer Engine does both in this one layer."""

    @classmethod
    def of(cls, plan: Plan) -> "LayerClasses":
        clamp = plan.model.experts.clamp if plan.model.experts else None
        activation = partial(SwiGLU, clamp, plan.kernels.fused_layers)
        if not plan.transformer_engine:
            column = tensor_parallel.ColumnParallelLinear
            return cls(RMSNorm, column, tensor_parallel.RowParallelLinear, activation, RMSNorm, column)
        from megatron.core.extensions import transformer_engine as te

        plain = te.TENorm, te.TEColumnParallelLinear, te.TERowParallelLinear, activation
        if plan.uses_lora:  # an adapter needs the norm's output, which the fused layer keeps to itself
            return cls(*plain, te.TENorm, te.TEColumnParallelLinear)
        return cls(*plain, IdentityOp, te.TELayerNormColumnParallelLinear)


class RMSNorm(torch.nn.RMSNorm):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: object) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        mark_replicated(self, config)


def mark_replicated(module: torch.nn.Module, config: TransformerConfig) -> None:
    """Under SP each rank sees only its own tokens. Without this tag the gradients are not summed, silently."""
    for parameter in module.parameters():
        vars(parameter)["sequence_parallel"] = config.sequence_parallel
