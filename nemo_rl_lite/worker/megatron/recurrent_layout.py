"""The order of the rows in a recurrent layer's tensors: in Hugging Face's files, and on a TP rank."""

from itertools import accumulate
from typing import NamedTuple

from nemo_rl_lite.models.architecture import Recurrent


class Parts(NamedTuple):
    """What a stored tensor's rows hold."""

    names: tuple[str, ...]
    is_grouped: bool = False
    """The parts repeat for each key head, where otherwise each part comes once, for all heads."""


def input_projections(shape: Recurrent) -> dict[str, Parts]:
    """Returns the modules in the files that our `in_proj` joins."""
    if shape.kind == "mamba":
        return {"in_proj": Parts(("gate", "value", "key", "query", "time_step"))}
    if shape.grouped_projection:
        return {
            "in_proj_qkvz": Parts(("query", "key", "value", "gate"), is_grouped=True),
            "in_proj_ba": Parts(("beta", "time_step"), is_grouped=True),
        }
    return {
        "in_proj_qkv": Parts(("query", "key", "value")),
        "in_proj_z": Parts(("gate",)),
        "in_proj_a": Parts(("time_step",)),
        "in_proj_b": Parts(("beta",)),
    }


def convolution(shape: Recurrent) -> Parts:
    return Parts(("value", "key", "query") if shape.kind == "mamba" else ("query", "key", "value"))


def local_rows(shape: Recurrent, parts: Parts, tp: int, tp_rank: int) -> tuple[int, list[tuple[int, int, int]]]:
    """Returns a stored tensor's number of rows, and a rank's stretches: their starts there and here, and lengths."""
    local_sizes = _sizes(shape.shard(tp))
    local_starts = dict(zip(local_sizes, accumulate(local_sizes.values(), initial=0), strict=False))
    stretches = []
    if parts.is_grouped:
        sizes = _sizes(shape.shard(shape.key_heads))
        start = tp_rank * sum(local_sizes[name] for name in parts.names)
        for key_head in range(shape.key_heads // tp):
            for name in parts.names:
                stretches.append((start, local_starts[name] + key_head * sizes[name], sizes[name]))
                start += sizes[name]
    else:
        start = 0
        for name in parts.names:
            stretches.append((start + tp_rank * local_sizes[name], local_starts[name], local_sizes[name]))
            start += tp * local_sizes[name]
    return tp * sum(local_sizes[name] for name in parts.names), stretches


def _sizes(shape: Recurrent) -> dict[str, int]:
    """Returns each part's number of rows, in the order that `RecurrentMixer` has them."""
    return {
        "query": shape.keys,
        "key": shape.keys,
        "value": shape.values,
        "gate": shape.values,
        "time_step": shape.heads,
        "beta": shape.heads,
    }
