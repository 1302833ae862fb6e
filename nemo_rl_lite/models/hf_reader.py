"""A model's files, read one tensor at a time: plain, block-FP8 or MXFP4."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nemo_rl_lite.errors import UserError
from nemo_rl_lite.models import hub, stacked_experts
from nemo_rl_lite.models.architecture import Architecture

FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The values of E2M1's three low bits. The fourth is the sign."""


class HFWeightReader:
    """Reads the safetensors files in a folder, which stay open until `stack` closes."""

    def __init__(self, model: Architecture, folder: Path, stack: ExitStack) -> None:
        self.model = model
        self.folder = folder
        self.files: dict[str, Any] = {}
        for path in hub.weight_files(folder):
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except SafetensorError as error:
                raise UserError(f"{path} is damaged: {error}") from None
            self.files |= dict.fromkeys(file.keys(), file)

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Any:
        """Returns a tensor or, where it is stored plainly, a lazy slice of one. Checks its `shape` if given."""
        location = stacked_experts.locate(self.model, name)
        if location:
            source = self._expert_of(location.stored_name, location.expert)[location.outputs]
        else:
            source = self._slice(name)
            if not source.get_dtype().startswith(("F16", "F32", "F64", "BF16")):
                source = self._from_block_fp8(name)
        found = tuple(source.shape if isinstance(source, Tensor) else source.get_shape())
        if shape is not None and found != shape:
            raise UserError(f"{name} in {self.folder} has shape {found}, but config.json implies {shape}.")
        return source

    def check_none_is_left_over(self, names: set[str]) -> None:
        """Refuses files that hold a weight which is not among `names`."""
        known = {stacked_experts.stored_name(self.model, name) for name in names}
        for name in self._stored_names():
            if name not in known and name != "lm_head.weight":
                raise UserError(f"The weights in {self.folder} hold {name}, for which config.json has no place.")

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields all of the model's tensors, dequantised and with each expert's apart."""
        for stored in self._stored_names():
            for name in stacked_experts.unstacked_names(self.model, stored):
                yield name, self.read(name)[:]

    def _stored_names(self) -> list[str]:
        """Returns the names of the model's weights in the files. A quantised one comes once, without its scales."""
        names = [name for name in self.files if not name.endswith("inv_freq")]
        if self.model.stores_mtp_layer:
            names = [name for name in names if not name.startswith(f"model.layers.{self.model.layers}.")]
        stems = (name.removesuffix("_scale_inv").removesuffix("_blocks").removesuffix("_scales") for name in names)
        return list(dict.fromkeys(stems))

    def _slice(self, name: str) -> Any:
        if name not in self.files:
            raise UserError(f"The weights in {self.folder} have no {name}.")
        return self.files[name].get_slice(name)

    def _expert_of(self, stacked_name: str, expert: int) -> Tensor:
        """Returns one expert's part of a stacked tensor, with its outputs first."""
        if f"{stacked_name}_blocks" in self.files:
            return self._from_mxfp4(stacked_name, expert)
        return self._slice(stacked_name)[expert].t()

    def _from_block_fp8(self, name: str) -> Tensor:
        if not self.model.fp8_block:
            raise UserError(f"{name} in {self.folder} is quantised, and config.json does not say how.")
        weight = self._slice(name)[:].float()
        scales = self._slice(f"{name}_scale_inv")[:].float()
        height, width = self.model.fp8_block
        for band, band_scales in zip(weight.split(height), scales, strict=True):
            band *= band_scales.repeat_interleave(width)[: weight.shape[1]]
        return weight

    def _from_mxfp4(self, name: str, expert: int) -> Tensor:
        """Dequantises one expert. Each byte holds two numbers, the low half first, and each 32 share a power of two."""
        packed = self._slice(f"{name}_blocks")[expert]
        exponents = self._slice(f"{name}_scales")[expert].int() - 127
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(2).int()
        table = torch.tensor([*FP4, *(-value for value in FP4)])
        return table[codes].ldexp(exponents[..., None]).flatten(1)
