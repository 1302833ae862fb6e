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

RETURN_HINT = "Return a list with one number, or None, for each completion."


@dataclass
class RewardOutput:
    """What a reward function gave for one group: its scores, and what it passed to TRL's two logging hooks."""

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


def score(name: str, group: dict[str, list[Any]], state: object) -> RewardOutput:
    """Calls a reward on one group. Whatever goes wrong becomes a `RuntimeError` that says what."""
    output = RewardOutput()
    reward = functions.load(name)
    count = len(group["completions"])
    hooks = {"log_metric": output.log_metric, "log_extra": output.log_extra, "trainer_state": state}
    arguments = functions.accepted(reward, group | hooks)
    if "completion_ids" in arguments:  # they travel as arrays, and TRL's convention is lists
        arguments["completion_ids"] = [np.asarray(ids).tolist() for ids in arguments["completion_ids"]]
    try:
        result = _awaited(reward(**arguments))
        if isinstance(result, Iterable) and not isinstance(result, Mapping | Set | str | bytes):
            result = list(result)
    except BaseException:  # `sys.exit()` too
        raise RuntimeError(traceback.format_exc()) from None  # the user's own exception may not unpickle
    if not isinstance(result, list):
        raise RuntimeError(f"It returned {_describe(result)}. {RETURN_HINT}")
    output.values = [_as_score(value) for value in result]
    for column in (output.values, *output.extras.values()):
        if len(column) != count:
            raise RuntimeError(f"It gave {len(column)} values for {count} completions.")
    return output


def call_tool(tools: dict[str, str], call: dict[str, Any]) -> str:
    """Returns the tool's result as text. `tools` maps the names that the model sees to entries of `env.tools`."""
    if call["name"] not in tools:
        raise RuntimeError(f"There is no such tool. There are: {', '.join(tools)}.")
    try:
        tool = functions.load(tools[call["name"]])
        result = _awaited(tool(**call["arguments"]))
    except BaseException as error:
        raise RuntimeError(f"{type(error).__name__}: {error}") from None
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


def _as_score(value: Any) -> float | None:
    try:
        return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        raise RuntimeError(f"It gave a completion {_describe(value)}. {RETURN_HINT}") from None


def _describe(value: Any) -> str:
    return "None" if value is None else f"the {type(value).__name__} {value!r:.80}"


def _awaited(result: Any) -> Any:
    return _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns the one loop for all calls, as the clients that a user's module opens are bound to it."""
    return asyncio.new_event_loop()
