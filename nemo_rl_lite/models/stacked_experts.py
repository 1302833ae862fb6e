"""Converts from and to files that stack a layer's experts in one tensor, transposed, with gate and up interleaved.

The rest of the code knows each expert's tensors by the names that unstacked files give them.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from nemo_rl_lite.models.architecture import Architecture

_EXPERT_NAME = re.compile(r"(.*\.experts\.)(\d+)\.(gate|up|down)_proj\.(weight|bias)")
_STACKED_NAME = re.compile(r"(.*\.experts\.)(gate_up|down)_proj(_bias)?")
_OUTPUTS = {"gate": slice(0, None, 2), "up": slice(1, None, 2), "down": slice(None)}


class Location(NamedTuple):
    """Where one expert's tensor is in a stacked one, of [experts, inputs, outputs] or [experts, outputs]."""

    stored_name: str
    expert: int
    outputs: slice


def locate(model: Architecture, name: str) -> Location | None:
    """Returns None for a tensor that the model's files hold under its own name."""
    match = _EXPERT_NAME.fullmatch(name)
    if not (model.experts and model.experts.stacked and match):
        return None
    prefix, expert, projection, kind = match.groups()
    stem = "down_proj" if projection == "down" else "gate_up_proj"
    suffix = "_bias" if kind == "bias" else ""
    return Location(prefix + stem + suffix, int(expert), _OUTPUTS[projection])


def stored_name(model: Architecture, name: str) -> str:
    """Returns the name of the tensor in the model's files that holds this one."""
    location = locate(model, name)
    return location.stored_name if location else name


def unstacked_names(model: Architecture, stored: str) -> list[str]:
    """Returns the names of the tensors that a stored one holds: those of its experts, or else just its own."""
    match = _STACKED_NAME.fullmatch(stored)
    if not (model.experts and model.experts.stacked and match):
        return [stored]
    prefix, projections, is_bias = match.groups()
    kind = "bias" if is_bias else "weight"
    return [
        f"{prefix}{expert}.{projection}_proj.{kind}"
        for expert in range(model.experts.count)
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
            projections = location.outputs.step or 1
            stacks[stored] = tensor.new_empty(model.experts.count, *tensor.shape[1:], projections * len(tensor))
            missing_parts[stored] = model.experts.count * projections
        stacks[stored][location.expert, ..., location.outputs] = tensor.t()
        missing_parts[stored] -= 1
        if not missing_parts[stored]:
            yield stored, stacks.pop(stored)
    assert not stacks
