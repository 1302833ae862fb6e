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
PLAIN_DTYPES = ("F16", "F32", "F64", "BF16")


def open_weight_files(folder: Path, stack: ExitStack) -> dict[str, Any]:
    """Returns the open safetensors file of each stored tensor."""
    files: dict[str, Any] = {}
    for path in hub.weight_files(folder):
        try:
            file = stack.enter_context(safe_open(path, "pt"))
        except SafetensorError as error:
            raise UserError(f"{path} is damaged: {error}") from None
        files |= dict.fromkeys(file.keys(), file)
    return files


class HFWeightReader:
    """Reads the safetensors files in a folder, which stay open until `stack` closes."""

    def __init__(self, model: Architecture, folder: Path, stack: ExitStack) -> None:
        self.model = model
        self.folder = folder
        self.files = {_usual_name(model, name): (file, name) for name, file in open_weight_files(folder, stack).items()}
        """For each tensor, its file and its name there."""

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Any:
        """Returns a tensor or, where it is stored plainly, a lazy slice of one. Checks its `shape` if given."""
        location = stacked_experts.locate(self.model, name)
        if location and name not in self.files:  # transformers, and FP8 copies, store Qwen3.5's experts apart
            source = self._expert_of(location)[location.outputs]
        else:
            source = self._slice(name)
            if not source.get_dtype().startswith(PLAIN_DTYPES):
                source = self._from_block_fp8(name)
        found = tuple(source.shape if isinstance(source, Tensor) else source.get_shape())
        if shape is not None and found != shape:
            raise UserError(f"{name} in {self.folder} has shape {found}, but config.json implies {shape}.")
        return source

    def check_none_is_left_over(self, names: set[str]) -> None:
        """Refuses files that hold a weight which is not among `names`."""
        known = names | {stacked_experts.stored_name(self.model, name) for name in names}
        for name in self._stored_names():
            if name not in known and name != "lm_head.weight" and not name.startswith(self.model.names.carried):
                raise UserError(f"The weights in {self.folder} hold {name}, for which config.json has no place.")

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields all of the language model's tensors, dequantised and with each expert's apart."""
        for stored in self._stored_names():
            is_replaced = self.model.score_head and stored == "lm_head.weight"
            if not stored.startswith(self.model.names.carried) and not is_replaced:
                for name in stacked_experts.unstacked_names(self.model, stored):
                    yield name, self.read(name)[:]

    def carried_names(self) -> list[str]:
        return [name for name in self._stored_names() if name.startswith(self.model.names.carried)]

    def _stored_names(self) -> list[str]:
        """Returns the names of the model's weights in the files. A quantised one comes once, without its scales."""
        names = [name for name in self.files if not name.endswith("inv_freq")]
        if self.model.stores_mtp_layer:
            unread = {f"model.layers.{self.model.layers}.", "mtp."} - set(self.model.names.carried)
            names = [name for name in names if not name.startswith(tuple(unread))]
        stems = (name.removesuffix("_scale_inv").removesuffix("_blocks").removesuffix("_scales") for name in names)
        return list(dict.fromkeys(stems))

    def _slice(self, name: str) -> Any:
        if name not in self.files:
            raise UserError(f"The weights in {self.folder} have no {name}.")
        file, name_in_file = self.files[name]
        return file.get_slice(name_in_file)

    def _expert_of(self, location: stacked_experts.Location) -> Tensor:
        """Returns one expert's part of a stacked tensor, with its outputs first."""
        if f"{location.stored_name}_blocks" in self.files:
            return self._from_mxfp4(location.stored_name, location.expert)
        stack = self._slice(location.stored_name)
        if not stack.get_dtype().startswith(PLAIN_DTYPES):
            raise UserError(f"{location.stored_name} in {self.folder} is quantised in a way that is not read.")
        return stack[location.expert].t() if location.is_transposed else stack[location.expert]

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


def carried_tensors(model: Architecture, folder: Path, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Yields what an export copies, such as a vision tower, as it is stored. Only what is quantised gets `dtype`."""
    with ExitStack() as stack:
        reader = HFWeightReader(model, folder, stack)
        for name in reader.carried_names():
            tensor = reader.read(name)[...]
            yield name, tensor.to(dtype) if f"{name}_scale_inv" in reader.files else tensor


def _usual_name(model: Architecture, name: str) -> str:
    other = model.names.other_prefix
    return model.names.prefix + name.removeprefix(other) if other and name.startswith(other) else name
