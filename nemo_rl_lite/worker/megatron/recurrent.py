"""Mamba-2 and the gated delta net. Megatron's own cannot start from a state in training, and need a GPU.

TP splits the key heads, each with its heads. The weights have Hugging Face's names.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from nemo_rl_lite.models.architecture import Block
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron.compat import ContextCarrier
from nemo_rl_lite.worker.megatron.layers import LayerClasses, hf_layer_index, stage_layers
from nemo_rl_lite.worker.ops.attention_context import RecurrentInputs


class RecurrentMixer(torch.nn.Module):
    """One recurrent layer. A rank's outputs of `in_proj` are queries, keys, values, gates, time steps and betas."""

    def __init__(self, plan: Plan, config: TransformerConfig, layer_number: int, **_: object) -> None:
        super().__init__()
        model = plan.model
        whole = model.recurrent
        assert whole
        shape = self.shape = whole.shard(plan.layout.tp)
        self.is_mamba = shape.kind == "mamba"
        self.index = model.layers_with(Block.RECURRENT, stage_layers(plan)).index(hf_layer_index(plan, layer_number))
        self.epsilon = model.norm_epsilon
        self.uses_fla = plan.uses_fla
        classes = LayerClasses.of(plan)
        common = {"config": config, "init_method": config.init_method, "bias": False, "is_expert": False}
        dtype = config.params_dtype

        self.in_proj = classes.normed_column_linear(
            model.hidden_size, whole.projection_size, gather_output=False, skip_bias_add=False, **common
        )
        self.conv_weight = _sharded_parameter(shape.conv_channels, 1, shape.conv_width, dtype=dtype)
        self.conv_bias = _sharded_parameter(shape.conv_channels, dtype=dtype) if shape.conv_bias else None
        # Qwen3.5's files hold A_log in float32, and bfloat16 would change a head's decay by up to 1%.
        self.A_log = _sharded_parameter(shape.heads, dtype=torch.float32)
        self.dt_bias = _sharded_parameter(shape.heads, dtype=torch.float32)
        self.D = _sharded_parameter(shape.heads, dtype=torch.float32) if self.is_mamba else None
        if self.is_mamba:
            self.norm_weight = _sharded_parameter(shape.values, dtype=dtype)
        else:
            self.norm_weight = torch.nn.Parameter(torch.empty(shape.value_size, dtype=dtype))
        self.out_proj = classes.row_linear(
            whole.values, model.hidden_size, input_is_parallel=True, skip_bias_add=True, **common
        )

    def forward(self, hidden: Tensor, packed_seq_params: ContextCarrier, **_: object) -> Any:
        """Returns the output and no bias, as Megatron's layers do. `hidden` is [tokens, 1, hidden size]."""
        shape = self.shape
        projected = self.in_proj(hidden)[0].squeeze(1)
        rates_size = shape.projection_size - shape.conv_channels - shape.values
        qkv, gate, rates = projected.split([shape.conv_channels, shape.values, rates_size], 1)
        rates = rates.float()
        time_step = F.softplus(rates[:, : shape.heads] + self.dt_bias)
        inputs = RecurrentInputs(
            index=self.index,
            qkv=qkv,
            log_decay=-self.A_log.exp() * time_step,
            beta=time_step if self.is_mamba else rates[:, shape.heads :].sigmoid(),
            conv_weight=self.conv_weight.squeeze(1),
            conv_bias=self.conv_bias,
            skip=self.D,
        )
        out = packed_seq_params.context.recur(inputs)
        return self.out_proj(self._gated_norm(out.flatten(1), gate)[:, None])

    def _gated_norm(self, out: Tensor, gate: Tensor) -> Tensor:
        """Mamba gates, and then norms each key head's values. A delta net norms each head, and then gates."""
        shape = self.shape
        weight: Tensor = self.norm_weight
        group_size = shape.values // shape.key_heads
        if not self.is_mamba:  # all heads share its weight, so the gradient is summed over TP
            weight = tensor_parallel.copy_to_tensor_model_parallel_region(weight).repeat(shape.heads)
            group_size = shape.value_size
        if self.uses_fla:
            from nemo_rl_lite.worker.ops.fla_scan import gated_norm

            return gated_norm(out, gate, weight, self.epsilon, group_size, gates_last=not self.is_mamba)

        def norm(x: Tensor) -> Tensor:
            return F.rms_norm(x.unflatten(1, (-1, group_size)), [group_size], eps=self.epsilon).flatten(1) * weight

        opening = F.silu(gate.float())
        return (norm(out * opening) if self.is_mamba else norm(out.float()) * opening).to(out.dtype)


def _sharded_parameter(*shape: int, dtype: torch.dtype) -> torch.nn.Parameter:
    parameter = torch.nn.Parameter(torch.empty(shape, dtype=dtype))
    tensor_parallel.set_tensor_model_parallel_attributes(parameter, is_parallel=True, dim=0, stride=1)
    return parameter
