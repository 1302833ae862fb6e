"""Rotary position embeddings, with a position for each token."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_rl_lite.models.families import transformers_config
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.ops.device import uses_triton


class Rope:
    """A model's RoPE frequencies as transformers computes them, and the softmax scale that goes with them."""

    def __init__(self, plan: Plan, model_folder: Path) -> None:
        model = plan.model
        self.mla = model.latent
        self.fused = plan.kernels.fused_layers
        self.size = self.mla.rope_size if self.mla else int(model.head_size * model.rope_share)
        """How much of a head is turned: with MLA its end, and otherwise its start."""
        self.frequencies: Tensor = torch.zeros(0, device=plan.device)
        self.attention_factor = 1.0
        """YaRN lengthens what it turns by this."""
        self.softmax_scale: float = model.attention_scale or model.head_size**-0.5
        if model.rope_needs_transformers:
            config = transformers_config(model_folder / "config.json", model.transformers_type)
            self._read_settings(config.get_text_config())
        elif model.rope_theta:
            self.frequencies = self._plain_frequencies(model.rope_theta).to(plan.device)

    def _plain_frequencies(self, theta: float) -> Tensor:
        return 1 / theta ** (torch.arange(0, self.size, 2) / self.size)

    def _read_settings(self, config: Any) -> None:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # which takes a second or two

        settings = config.rope_parameters
        if settings["rope_type"] == "default":
            frequencies = self._plain_frequencies(settings["rope_theta"])
        else:
            frequencies, self.attention_factor = ROPE_INIT_FUNCTIONS[settings["rope_type"]](config)
            if self.mla:
                mscale = 1 + 0.1 * (settings.get("mscale_all_dim") or 0) * math.log(max(1, settings.get("factor", 1)))
                self.softmax_scale *= mscale**2
        self.frequencies = frequencies.to(self.frequencies.device)

    def at(self, positions: Tensor) -> Callable[[Tensor], Tensor]:
        """Returns a function that rotates tensors of [tokens, heads, head size], and gives contiguous ones."""
        if not self.size:
            return lambda x: x.contiguous()
        rotate = self._whole_heads(positions)
        mla = self.mla

        def rotate_the_start(x: Tensor) -> Tensor:
            if x.shape[-1] == self.size:
                return rotate(x)
            rope, nope = x.tensor_split([self.size], -1)
            return torch.cat([rotate(rope), nope], -1)

        def rotate_the_end(x: Tensor) -> Tensor:
            assert mla
            nope, rope = x.tensor_split([-self.size], -1)
            rope = rope.unflatten(-1, (-1, 2)).mT.flatten(-2) if mla.interleaved else rope.contiguous()
            return torch.cat([nope, rotate(rope)], -1)

        return rotate_the_end if mla else rotate_the_start

    def _whole_heads(self, positions: Tensor) -> Callable[[Tensor], Tensor]:
        angles = positions[:, None, None] * self.frequencies
        cos = angles.cos() * self.attention_factor
        sin = angles.sin() * self.attention_factor
        if self.fused and uses_triton(angles):
            from nemo_rl_lite.worker.ops.layer_kernels import Rotate

            return lambda x: Rotate.apply(x, cos, sin)
        cos = torch.cat([cos, cos], -1)
        sin = torch.cat([-sin, sin], -1)
        return lambda x: (x * cos).addcmul_(x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)
