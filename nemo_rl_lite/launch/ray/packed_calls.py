"""A call as one string of bytes, made once for all its ranks. Ray would serialise each argument again for each."""

import pickle
from collections.abc import Sequence
from typing import Any

import ray

from nemo_rl_lite.protocol.interfaces import Call

MAX_INLINE_BYTES = 50_000
"""Ray would put a copy of a much larger argument into its store for each rank."""


def pack(call: Call) -> tuple[Any, ...]:
    """Returns arguments for an actor's method. Ray resolves a reference only if it is an argument of its own."""
    given = dict(enumerate(call.args)) | dict(call.kwargs)
    references = {place: value for place, value in given.items() if isinstance(value, ray.ObjectRef)}
    plain = {place: value for place, value in given.items() if place not in references}
    packed = pickle.dumps((call.method, len(call.args), plain, list(references)))
    return (ray.put(packed) if len(packed) > MAX_INLINE_BYTES else packed, *references.values())


def unpack(wants_result: bool, packed: bytes, resolved: Sequence[Any]) -> Call:
    method, positional_count, given, places = pickle.loads(packed)
    given.update(zip(places, resolved, strict=True))
    args = tuple(given.pop(index) for index in range(positional_count))
    return Call(method, args, given, wants_result)
