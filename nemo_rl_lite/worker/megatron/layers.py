"""The modules that we put into Megatron's layers, and the choice between Transformer Engine's and Megatron's own."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor

from nemo_rl_lite.models.architecture import Block
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron.compat import ContextCarrier
from nemo_rl_lite.worker.ops.device import uses_triton

CLAMPED_GATE_SCALE = 1.702
"""With this scale, gpt-oss's sigmoid gate approximates a GELU."""


def stage_layers(plan: Plan) -> range:
    """Returns the layers of this rank's pipeline stage, by Hugging Face's numbers."""
    return plan.layout.stages(plan.model.layers)[parallel_state.get_pipeline_model_parallel_rank()]


def hf_layer_index(plan: Plan, layer_number: int) -> int:
    """Returns Hugging Face's index of a layer. Megatron counts from 1, and each block as a layer."""
    return (layer_number - 1) // plan.model.blocks_per_layer


class CoreAttention(torch.nn.Module):
    """Fills Megatron's `core_attention`, and is the `AttentionLayer` that a context sees."""

    def __init__(self, plan: Plan, config: TransformerConfig, layer_number: int, **_: object) -> None:
        super().__init__()
        model = plan.model
        layer = hf_layer_index(plan, layer_number)
        self.index = model.layers_with(Block.ATTENTION, stage_layers(plan)).index(layer)
        self.is_mla = model.latent is not None
        self.window = model.sliding_window if layer in model.windowed_layers else None
        self.sinks = None
        if model.sinks:
            self.sinks = torch.nn.Parameter(torch.empty(model.heads // plan.layout.tp, dtype=config.params_dtype))
            tensor_parallel.set_tensor_model_parallel_attributes(self.sinks, is_parallel=True, dim=0, stride=1)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *_: object, packed_seq_params: ContextCarrier, **__: object
    ) -> Tensor:
        return packed_seq_params.context.attend(self, q, k, v)


class Attention(SelfAttention):
    """Megatron's attention, with a short cut for decoding, where each of its copies and norms would be a kernel."""

    def forward(self, hidden: Tensor, *arguments: Any, packed_seq_params: ContextCarrier, **options: Any) -> Any:
        context = packed_seq_params.context
        splits_kv_heads = self.config.num_query_groups < self.world_size
        if splits_kv_heads or not context.takes_fused_qkv:
            return super().forward(hidden, *arguments, packed_seq_params=packed_seq_params, **options)
        qkv, _ = self.linear_qkv(hidden)
        qkv = qkv.view(len(qkv), self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head)
        query = qkv[:, :, :-2]
        if self.config.attention_output_gate:
            query, gate = query.chunk(2, 2)
        out = context.attend_fused_qkv(self.core_attention, query, qkv[:, :, -2], qkv[:, :, -1], self._qk_norms())
        if self.config.attention_output_gate:
            out = (out.view(gate.shape) * gate.float().sigmoid()).to(out.dtype)
        return self.linear_proj(out.reshape(len(out), 1, -1))

    def _qk_norms(self) -> tuple[Tensor, Tensor] | None:
        if not self.config.qk_layernorm:
            return None
        if self.config.layernorm_zero_centered_gamma:
            return self.q_layernorm.weight.float() + 1, self.k_layernorm.weight.float() + 1
        return self.q_layernorm.weight, self.k_layernorm.weight


class SwiGLU(torch.nn.Module):
    """The MLP's activation, of the gate and up projections side by side. With a `clamp` it is gpt-oss's variant."""

    def __init__(self, clamp: float | None, fused: bool, **_: object) -> None:
        super().__init__()
        self.clamp = clamp
        self.fused = fused

    def forward(self, gate_up: Tensor) -> Tensor:
        if self.fused and uses_triton(gate_up):
            from nemo_rl_lite.worker.ops import layer_kernels

            return layer_kernels.SwiGLU.apply(gate_up, self.clamp, CLAMPED_GATE_SCALE if self.clamp else 1.0)
        gate, up = gate_up.chunk(2, -1)
        if not self.clamp:
            return torch.nn.functional.silu(gate) * up
        gate = gate.clamp(max=self.clamp)
        return gate * (CLAMPED_GATE_SCALE * gate).sigmoid() * (up.clamp(-self.clamp, self.clamp) + 1)


class SquaredReLU(torch.nn.Module):
    """The activation of an MLP without a gate."""

    def __init__(self, **_: object) -> None:
        super().__init__()

    def forward(self, up: Tensor) -> Tensor:
        positive = up.relu()
        return positive * positive


@dataclass(frozen=True)
class LayerClasses:
    """The classes that a model is built from: Transformer Engine's, or else Megatron's own."""

    norm: Any
    column_linear: Any
    row_linear: Any
    activation: Any
    pre_norm: Any
    normed_column_linear: Any
    """The linear layer that follows `pre_norm`. Transformer Engine does both in this one layer."""

    @classmethod
    def of(cls, plan: Plan) -> "LayerClasses":
        clamp = plan.model.experts.clamp if plan.model.experts else None
        activation = partial(SwiGLU, clamp, plan.kernels.fused_layers) if plan.model.gated_mlp else SquaredReLU
        if not plan.transformer_engine:
            return cls(
                norm=RMSNorm,
                column_linear=tensor_parallel.ColumnParallelLinear,
                row_linear=tensor_parallel.RowParallelLinear,
                activation=activation,
                pre_norm=RMSNorm,
                normed_column_linear=tensor_parallel.ColumnParallelLinear,
            )
        from megatron.core.extensions import transformer_engine as te

        fused = fuses_norms(plan)
        return cls(
            norm=te.TENorm,
            column_linear=te.TEColumnParallelLinear,
            row_linear=te.TERowParallelLinear,
            activation=activation,
            pre_norm=IdentityOp if fused else te.TENorm,
            normed_column_linear=te.TELayerNormColumnParallelLinear if fused else te.TEColumnParallelLinear,
        )


def fuses_norms(plan: Plan) -> bool:
    """Returns whether a norm is part of the next linear layer. An adapter needs the norm's output, which that hides."""
    return plan.transformer_engine and not plan.uses_lora


class RMSNorm(torch.nn.RMSNorm):
    """PyTorch's norm, with the arguments that Megatron builds one with."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: object) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        self.is_zero_centered = config.layernorm_zero_centered_gamma
        mark_replicated(self, config)

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_zero_centered:
            return super().forward(x)
        # In bfloat16, adding 1 would round most of the weight away.
        return torch.rms_norm(x.float(), self.normalized_shape, self.weight.float() + 1, self.eps).to(x.dtype)


def mark_replicated(module: torch.nn.Module, config: TransformerConfig) -> None:
    """Has a module's gradients summed over TP under SP, where a rank sees only its tokens. Nothing warns without it."""
    for parameter in module.parameters():
        vars(parameter)["sequence_parallel"] = config.sequence_parallel
