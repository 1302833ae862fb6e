"""One call of a user's function, in one of the pool's processes. Only plain values and text come back."""

import asyncio
import inspect
import json
import traceback
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from nemo_rl_lite.rewards import functions
from nemo_rl_lite.storage.plain import plain

EXPECTED = "Return a list with one number, or None, for each completion."


@dataclass
class Returned:
    values: list[float | None] = field(default_factory=list)
    logged: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: Any, value: Any) -> None:
        self.logged.append((str(name), float(value)))

    def log_extra(self, column: Any, values: Iterable[Any]) -> None:
        self.extras[str(column)] = plain(list(values))


def import_all(names: list[str]) -> None:
    for name in names:
        functions.load(name)


def score(name: str, lists: dict[str, list[Any]], state: object) -> Returned:
    returned, reward, count = Returned(), functions.load(name), len(lists["completions"])
    hooks = {"log_metric": returned.log_metric, "log_extra": returned.log_extra, "trainer_state": state}
    arguments = functions.accepted(reward, lists | hooks)
    if "completion_ids" in arguments:  # they travel as arrays, and TRL's convention is lists
        arguments["completion_ids"] = [np.asarray(ids).tolist() for ids in arguments["completion_ids"]]
    try:
        result = _finished(reward(**arguments))
        if isinstance(result, Iterable) and not isinstance(result, Mapping | Set | str | bytes):
            result = list(result)
    except BaseException:  # `sys.exit()` too
        raise RuntimeError(traceback.format_exc()) from None  # the user's own exception may not unpickle
    if not isinstance(result, list):
        raise RuntimeError(f"It returned {_described(result)}. {EXPECTED}")
    returned.values = [_number(value) for value in result]
    if lengths := {len(column) for column in (returned.values, *returned.extras.values())} - {count}:
        raise RuntimeError(f"It gave {lengths.pop()} values for {count} completions.")
    return returned


def use_tool(known: dict[str, str], call: dict[str, Any]) -> str:
    if call["name"] not in known:
        raise RuntimeError(f"There is no such tool. There are: {', '.join(known)}.")
    try:
        result = _finished(functions.load(known[call["name"]])(**call["arguments"]))
    except BaseException as error:
        raise RuntimeError(f"{type(error).__name__}: {error}") from None
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


def _number(value: Any) -> float | None:
    try:
        return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        raise RuntimeError(f"It gave a completion {_described(value)}. {EXPECTED}") from None


def _described(value: Any) -> str:
    return "None" if value is None else f"the {type(value).__name__} {value!r:.80}"


def _finished(result: Any) -> Any:
    return _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as clients that a module opens are bound to it."""
    return asyncio.new_event_loop()
