"""Rotary position embeddings, with a position for each token."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from nemo_rl_lite.models.families import transformers_config
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron.distributed import uses_triton


class Rope:
    def __init__(self, plan: Plan, model_folder: Path) -> None:
        config = transformers_config(model_folder / "config.json", plan.model.transformers_type)
        self.latent = plan.model.latent
        size = self.latent.rope_size if self.latent else plan.model.head_size
        if (kind := config.rope_parameters["rope_type"]) == "default":
            frequencies, factor = 1 / config.rope_parameters["rope_theta"] ** (torch.arange(0, size, 2) / size), 1.0
        else:
            frequencies, factor = ROPE_INIT_FUNCTIONS[kind](config)
        self.frequencies: Tensor = frequencies.to(plan.device)
        self.softmax_scale: float = factor**2 * size**-0.5  # YaRN lengthens both queries and keys
        self.fused, self.factor = plan.kernels.fused_layers, factor
        if self.latent:
            scaling = config.rope_parameters if kind != "default" else {}
            growth = 1 + 0.1 * (scaling.get("mscale_all_dim") or 0) * math.log(max(1, scaling.get("factor", 1)))
            self.softmax_scale = growth**2 * plan.model.head_size**-0.5

    def at(self, positions: Tensor) -> Callable[[Tensor], Tensor]:
        """Rotates tensors of [tokens, heads, head size]."""
        rotate, latent = self._whole_heads(positions), self.latent
        if not latent:
            return rotate

        def rotate_the_end(x: Tensor) -> Tensor:
            start, end = x.tensor_split([-latent.rope_size], -1)
            end = end.unflatten(-1, (-1, 2)).mT.flatten(-2) if latent.interleaved else end.contiguous()
            return torch.cat([start, rotate(end) * self.factor], -1)

        return rotate_the_end

    def _whole_heads(self, positions: Tensor) -> Callable[[Tensor], Tensor]:
        angles = positions[:, None, None] * self.frequencies
        if self.fused and uses_triton(angles):
            from nemo_rl_lite.worker.ops.layer_kernels import Rotate

            tables = angles.cos(), angles.sin()
            return lambda x: Rotate.apply(x, *tables)
        cos, sin = torch.cat([angles.cos()] * 2, -1), torch.cat([-angles.sin(), angles.sin()], -1)
        return lambda x: (x * cos).addcmul_(x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)
