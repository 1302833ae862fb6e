"""gpt-oss: attention sinks, a sliding window in every other layer, biases everywhere and a clamped SwiGLU.

Its files stack a layer's experts, transposed and with gate and up interleaved. Inside, they go by the names that the
other families' files give them.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from nemo_rl_lite.models.architecture import Experts
from nemo_rl_lite.models.families.dense import windows

if TYPE_CHECKING:
    from torch import Tensor

DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
}
_OF_EXPERT = re.compile(r"(.*\.experts\.)(\d+)\.(gate|up|down)_proj\.(weight|bias)")
_STACKED = re.compile(r"(.*\.experts\.)(gate_up|down)_proj(_bias)?")


def parse_config(config: dict[str, Any]) -> dict[str, Any]:
    layers = range(config["num_hidden_layers"])
    sizes = config["num_local_experts"], config["num_experts_per_tok"], config["intermediate_size"]
    experts = Experts(tuple(layers), *sizes, clamp=config["swiglu_limit"], router_name="router")
    return {"experts": experts, "qkv_bias": True, "other_biases": True, "sinks": True, **windows(config, layers[::2])}


def stacked_place(name: str) -> tuple[str, int, slice] | None:
    """For an expert's tensor: the stored one, the expert, and which of its outputs."""
    if not (match := _OF_EXPERT.fullmatch(name)):
        return None
    prefix, expert, part, kind = match.groups()
    stored = f"{prefix}{'down' if part == 'down' else 'gate_up'}_proj{'_bias' if kind == 'bias' else ''}"
    return stored, int(expert), slice(None) if part == "down" else slice(int(part == "up"), None, 2)


def unstacked_names(stored: str, experts: int) -> list[str]:
    """The experts' tensors that a stored one holds, if it is of experts."""
    if not (match := _STACKED.fullmatch(stored)):
        return []
    prefix, parts, is_bias = match.groups()
    kind = "bias" if is_bias else "weight"
    return [f"{prefix}{expert}.{part}_proj.{kind}" for expert in range(experts) for part in parts.split("_")]


def stacked(tensors: Iterable[tuple[str, Tensor]], experts: int) -> Iterator[tuple[str, Tensor]]:
    """The tensors as its files hold them."""
    filling: dict[str, tuple[Tensor, int]] = {}
    for name, tensor in tensors:
        if not (place := stacked_place(name)):
            yield name, tensor
            continue
        stored, expert, outputs = place
        parts, shape = outputs.step or 1, tensor.shape
        whole, count = (
            filling.pop(stored) if stored in filling else (tensor.new_empty(experts, *shape[1:], parts * shape[0]), 0)
        )
        whole[expert, ..., outputs] = tensor.t()
        if count + 1 < experts * parts:
            filling[stored] = whole, count + 1
        else:
            yield stored, whole
    assert not filling
