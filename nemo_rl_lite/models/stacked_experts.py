"""Converts from and to files that stack a layer's experts in one tensor.

gpt-oss interleaves gate and up, and transposes each matrix. Qwen3.5 concatenates them, and does not. The rest of the
code knows each expert's tensors by the names that unstacked files give them.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from nemo_rl_lite.models.architecture import Architecture, Experts

_EXPERT_NAME = re.compile(r"(.*\.experts\.)(\d+)\.(gate|up|down)_proj\.(weight|bias)")
_STACKED_NAME = re.compile(r"(.*\.experts\.)(gate_up|down)_proj(_bias)?")


class Location(NamedTuple):
    """Where one expert's tensor is in a stacked one."""

    stored_name: str
    expert: int
    outputs: slice
    projections: int
    """How many of an expert's projections the stacked tensor holds."""
    is_transposed: bool
    """Whether the stacked tensor is [experts, inputs, outputs], and not [experts, outputs, inputs]."""


def locate(model: Architecture, name: str) -> Location | None:
    """Returns None for a tensor that the model's files hold under its own name."""
    experts = _stacked_experts(model, name)
    match = _EXPERT_NAME.fullmatch(name)
    if not (experts and match):
        return None
    prefix, expert, projection, kind = match.groups()
    suffix = "_bias" if kind == "bias" else ""
    is_interleaved = experts.stacked == "interleaved"
    if projection == "down":
        return Location(f"{prefix}down_proj{suffix}", int(expert), slice(None), 1, is_interleaved)
    half = int(projection == "up")
    outputs = slice(half, None, 2) if is_interleaved else slice(half * experts.size, (half + 1) * experts.size)
    return Location(f"{prefix}gate_up_proj{suffix}", int(expert), outputs, 2, is_interleaved)


def stored_name(model: Architecture, name: str) -> str:
    """Returns the name of the tensor in the model's files that holds this one."""
    location = locate(model, name)
    return location.stored_name if location else name


def unstacked_names(model: Architecture, stored: str) -> list[str]:
    """Returns the names of the tensors that a stored one holds: those of its experts, or else just its own."""
    experts = _stacked_experts(model, stored)
    match = _STACKED_NAME.fullmatch(stored)
    if not (experts and match):
        return [stored]
    prefix, projections, is_bias = match.groups()
    kind = "bias" if is_bias else "weight"
    return [
        f"{prefix}{expert}.{projection}_proj.{kind}"
        for expert in range(experts.count)
        for projection in projections.split("_")
    ]


def as_stored(model: Architecture, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors as the model's files hold them. A stacked one comes once its last part has."""
    stacks: dict[str, Tensor] = {}
    missing_parts: dict[str, int] = {}
    for name, tensor in tensors:
        location = locate(model, name)
        if not location:
            yield name, tensor
            continue
        assert model.experts
        stored = location.stored_name
        if stored not in stacks:
            stacks[stored] = _empty_stack(model.experts.count, location, tensor)
            missing_parts[stored] = model.experts.count * location.projections
        expert = stacks[stored][location.expert]
        (expert.t() if location.is_transposed else expert)[location.outputs] = tensor
        missing_parts[stored] -= 1
        if not missing_parts[stored]:
            yield stored, stacks.pop(stored)
    assert not stacks


def _empty_stack(experts: int, location: Location, part: Tensor) -> Tensor:
    shape = [location.projections * len(part), *part.shape[1:]]
    return part.new_empty(experts, *(shape[::-1] if location.is_transposed else shape))


def _stacked_experts(model: Architecture, name: str) -> Experts | None:
    """Carried tensors stay as they are, whatever their names."""
    is_stacked = model.experts and model.experts.stacked and not name.startswith(model.names.carried)
    return model.experts if is_stacked else None
