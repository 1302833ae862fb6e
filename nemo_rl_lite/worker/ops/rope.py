"""Rotary position embeddings, with a position for each token."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from nemo_rl_lite.models.families import transformers_config
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.ops.device import uses_triton


class Rope:
    """A model's RoPE frequencies as transformers computes them, and the softmax scale that goes with them."""

    def __init__(self, plan: Plan, model_folder: Path) -> None:
        config = transformers_config(model_folder / "config.json", plan.model.transformers_type)
        self.mla = plan.model.latent
        self.fused = plan.kernels.fused_layers
        rope_size = self.mla.rope_size if self.mla else plan.model.head_size
        rope_type = config.rope_parameters["rope_type"]
        if rope_type == "default":
            frequencies = 1 / config.rope_parameters["rope_theta"] ** (torch.arange(0, rope_size, 2) / rope_size)
            self.attention_factor = 1.0
        else:
            frequencies, self.attention_factor = ROPE_INIT_FUNCTIONS[rope_type](config)
        self.frequencies: Tensor = frequencies.to(plan.device)
        self.softmax_scale: float = self.attention_factor**2 * rope_size**-0.5  # YaRN lengthens queries and keys
        if self.mla:
            scaling = config.rope_parameters if rope_type != "default" else {}
            mscale = 1 + 0.1 * (scaling.get("mscale_all_dim") or 0) * math.log(max(1, scaling.get("factor", 1)))
            self.softmax_scale = mscale**2 * plan.model.head_size**-0.5

    def at(self, positions: Tensor) -> Callable[[Tensor], Tensor]:
        """Returns a function that rotates tensors of [tokens, heads, head size]. MLA rotates only a head's end."""
        rotate = self._whole_heads(positions)
        mla = self.mla
        if not mla:
            return rotate

        def rotate_the_end(x: Tensor) -> Tensor:
            nope, rope = x.tensor_split([-mla.rope_size], -1)
            rope = rope.unflatten(-1, (-1, 2)).mT.flatten(-2) if mla.interleaved else rope.contiguous()
            return torch.cat([nope, rotate(rope) * self.attention_factor], -1)

        return rotate_the_end

    def _whole_heads(self, positions: Tensor) -> Callable[[Tensor], Tensor]:
        angles = positions[:, None, None] * self.frequencies
        cos = angles.cos()
        sin = angles.sin()
        if self.fused and uses_triton(angles):
            from nemo_rl_lite.worker.ops.layer_kernels import Rotate

            return lambda x: Rotate.apply(x, cos, sin)
        cos = torch.cat([cos, cos], -1)
        sin = torch.cat([-sin, sin], -1)
        return lambda x: (x * cos).addcmul_(x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)
