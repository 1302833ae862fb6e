"""A model's files, read one tensor at a time: plain, block-FP8 or MXFP4."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nemo_rl_lite.errors import UserError
from nemo_rl_lite.models import hub
from nemo_rl_lite.models.architecture import Architecture
from nemo_rl_lite.models.families import gpt_oss

FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The values of E2M1's three low bits. The fourth is the sign."""


class HFWeightReader:
    def __init__(self, model: Architecture, folder: Path, stack: ExitStack) -> None:
        self.model, self.folder = model, folder
        self.files: dict[str, Any] = {}
        for path in hub.weight_files(folder):
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except SafetensorError as error:
                raise UserError(f"{path} is damaged: {error}") from None
            self.files |= dict.fromkeys(file.keys(), file)

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Any:
        """A tensor or, where it is stored plainly, a lazy slice of one."""
        if place := self._stacked_place(name):
            stored, expert, outputs = place
            source = (
                self._from_mxfp4(stored, expert)
                if f"{stored}_blocks" in self.files
                else self._slice(stored)[expert].t()
            )
            source = source[outputs]
        else:
            source = self._slice(name)
            if not source.get_dtype().startswith(("F16", "F32", "F64", "BF16")):
                source = self._from_block_fp8(name)
        found = tuple(source.shape if isinstance(source, Tensor) else source.get_shape())
        if shape is not None and found != shape:
            raise UserError(f"{name} in {self.folder} has shape {found}, but config.json implies {shape}.")
        return source

    def check_none_is_left_over(self, names: set[str]) -> None:
        known = {place[0] if (place := self._stacked_place(name)) else name for name in names}
        for name in self._stored_names():
            if name not in known and name != "lm_head.weight":
                raise UserError(f"The weights in {self.folder} hold {name}, for which config.json has no place.")

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """All of the model's, with plain numbers and with each expert's apart."""
        experts = self.model.experts
        for stored in self._stored_names():
            names = gpt_oss.unstacked_names(stored, experts.count) if experts and self.model.family == "gpt_oss" else []
            yield from ((name, self.read(name)[:]) for name in names or [stored])

    def _stored_names(self) -> list[str]:
        """A quantised tensor once, and none that is no weight of the model."""
        further_tokens = f"model.layers.{self.model.layers}." if self.model.latent else ()  # it predicts those
        used = [name for name in self.files if not name.endswith("inv_freq") and not name.startswith(further_tokens)]
        plain = (name.removesuffix("_scale_inv").removesuffix("_blocks").removesuffix("_scales") for name in used)
        return list(dict.fromkeys(plain))

    def _stacked_place(self, name: str) -> tuple[str, int, slice] | None:
        return gpt_oss.stacked_place(name) if self.model.family == "gpt_oss" else None

    def _slice(self, name: str) -> Any:
        if name not in self.files:
            raise UserError(f"The weights in {self.folder} have no {name}.")
        return self.files[name].get_slice(name)

    def _from_block_fp8(self, name: str) -> Tensor:
        if not self.model.fp8_block:
            raise UserError(f"{name} in {self.folder} is quantised, and config.json does not say how.")
        weight, scales = self._slice(name)[:].float(), self._slice(f"{name}_scale_inv")[:].float()
        height, width = self.model.fp8_block
        for rows, scale in zip(weight.split(height), scales, strict=True):
            rows *= scale.repeat_interleave(width)[: weight.shape[1]]
        return weight

    def _from_mxfp4(self, name: str, expert: int) -> Tensor:
        """Each byte holds two numbers, the low half first, and each 32 share a power of two."""
        pairs, exponents = self._slice(f"{name}_blocks")[expert], self._slice(f"{name}_scales")[expert]
        values = torch.tensor([*FP4, *(-value for value in FP4)])[
            torch.stack([pairs & 15, pairs >> 4], -1).flatten(2).int()
        ]
        return values.ldexp(exponents.int()[..., None] - 127).flatten(1)
