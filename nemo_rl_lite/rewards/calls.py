"""One call of a reward or a tool, in a process of `user_code`. Only plain values and text come back."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from nemo_rl_lite.rewards import functions
from nemo_rl_lite.rewards.reward import ENVIRONMENTS, Reward
from nemo_rl_lite.storage.plain import plain
from nemo_rl_lite.user_code.messages import CallFailed

RETURN_HINT = "Return a list with one number, or None, for each completion."
MAX_ERROR_CHARACTERS = 2000


class TrainerState(SimpleNamespace):
    """What reward functions get as `trainer_state`: `global_step`, `max_steps`, `epoch`, `max_completion_length`."""


@dataclass
class RewardOutput:
    """What a reward function gave for one group: its scores, and what it passed to TRL's two logging hooks."""

    values: list[float | None] = field(default_factory=list)
    logged: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    """Why a value is NaN, by its index, where that is known."""

    def log_metric(self, name: Any, value: Any) -> None:
        self.logged.append((str(name), float(value)))

    def log_extra(self, column: Any, values: Iterable[Any]) -> None:
        self.extras[str(column)] = plain(list(values))


class Observation(NamedTuple):
    """Text for the model, from a tool or an environment."""

    text: str
    length: int
    """In characters, before the text was cut to what any context could hold."""
    is_error: bool = False

    @classmethod
    def of(cls, value: Any, max_characters: int, is_error: bool = False) -> "Observation":
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        # JSON lets the model write a lone surrogate, which no tokenizer takes.
        return cls(text[:max_characters].encode(errors="replace").decode(), len(text), is_error)

    @classmethod
    def of_error(cls, message: str) -> "Observation":
        return cls.of(f"Error: {message}"[:MAX_ERROR_CHARACTERS], MAX_ERROR_CHARACTERS, is_error=True)


def load_all(rewards: Sequence[Reward], tools: Sequence[str]) -> None:
    """Does the imports, which no time-out should count."""
    for reward in rewards:
        reward.accepted({})
    for name in tools:
        functions.load(name)


def then[Result](result: Any, finish: Callable[[Any], Result]) -> Result | Awaitable[Result]:
    """Applies `finish` to what a user's function has returned, or later if that is to be awaited."""

    async def finish_later() -> Result:
        return finish(await result)

    return finish_later() if inspect.isawaitable(result) else finish(result)


async def within(seconds: float, function: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
    """Cancels one async call among many that takes too long, and then returns a `TimeoutError`."""
    try:
        async with asyncio.timeout(seconds) as limit:
            result = function(*arguments)
            return await result if inspect.isawaitable(result) else result
    except TimeoutError:
        if limit.expired():
            return TimeoutError()
        raise


def score(reward: Reward, group: dict[str, list[Any]], state: object) -> RewardOutput | Awaitable[RewardOutput]:
    output = RewardOutput()
    count = len(group["completions"])
    hooks = {"log_metric": output.log_metric, "log_extra": output.log_extra, "trainer_state": state}
    arguments = reward.accepted(group | hooks)
    if "completion_ids" in arguments:  # they travel as arrays, and TRL's convention is lists
        arguments["completion_ids"] = [np.asarray(ids).tolist() for ids in arguments["completion_ids"]]
    if ENVIRONMENTS in arguments:
        arguments[ENVIRONMENTS] = [one.restore() if hasattr(one, "restore") else one for one in arguments[ENVIRONMENTS]]

    def checked(result: Any) -> RewardOutput:
        if not isinstance(result, Iterable) or isinstance(result, Mapping | Set | str | bytes):
            raise CallFailed(f"It returned {describe(result)}. {RETURN_HINT}")
        output.values = [_as_score(value) for value in result]
        for column in (output.values, *output.extras.values()):
            if len(column) != count:
                raise CallFailed(f"It gave {len(column)} values for {count} completions.")
        return output

    return then(reward(arguments), checked)


def call_tool(name: str, arguments: dict[str, Any], max_characters: int) -> Observation | Awaitable[Observation]:
    """Calls an entry of `env.tools`."""
    return observe(functions.load(name), arguments, max_characters)


def observe(
    tool: Callable[..., Any], arguments: dict[str, Any], max_characters: int
) -> Observation | Awaitable[Observation]:
    """Returns a tool's result or its error. The model reads either, and may try again."""

    def failed(error: BaseException) -> Observation:
        return Observation.of_error(f"{type(error).__name__}: {error}")

    async def observe_later(result: Awaitable[Any]) -> Observation:
        try:
            return Observation.of(await result, max_characters)
        except (Exception, SystemExit) as error:
            return failed(error)

    try:
        result = tool(**arguments)
        return observe_later(result) if inspect.isawaitable(result) else Observation.of(result, max_characters)
    except (Exception, SystemExit) as error:
        return failed(error)


def describe(value: Any) -> str:
    return "None" if value is None else f"the {type(value).__name__} {value!r:.80}"


def _as_score(value: Any) -> float | None:
    try:
        return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        raise CallFailed(f"It gave a completion {describe(value)}. {RETURN_HINT}") from None
