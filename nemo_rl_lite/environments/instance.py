"""The one environment of an episode's process. The driver calls these functions, and only plain values come back."""

import math
import random
import sys
from collections.abc import Awaitable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.random  # NumPy would import this when it is first used, which is in every fork

from nemo_rl_lite.environments.copies import Copy
from nemo_rl_lite.environments.definition import Definition
from nemo_rl_lite.rewards import functions
from nemo_rl_lite.rewards.calls import Observation, describe, observe, then
from nemo_rl_lite.user_code import process
from nemo_rl_lite.user_code.messages import CallFailed

type Eventually[Result] = Result | Awaitable[Result]

_imported: dict[str, Definition] = {}
_instance: Any = None


class Step(NamedTuple):
    """An environment's answer to a turn."""

    observation: Observation
    reward: float | None
    done: bool


def import_all(definitions: Sequence[Definition]) -> None:
    """Runs once in the fork server, so that no episode waits for an import."""
    for definition in definitions:
        _imported[definition.name] = definition
        assert definition.hooks


def reset(name: str, row: dict[str, Any], seed: int, max_characters: int) -> Eventually[Observation]:
    global _instance
    definition = _imported[name]
    _seed_generators(seed)
    _instance = definition.environment_class(**definition.kwargs)
    if "close" in definition.hooks:
        process.when_abandoned.append(_instance.close)

    def as_observation(returned: Any) -> Observation:
        if not isinstance(returned, str | None):
            raise CallFailed(f"It returned {describe(returned)}. Return a string or None.")
        return Observation.of(returned or "", max_characters)

    return then(_instance.reset(**functions.accepted(_instance.reset, row)), as_observation)


def step(reply: str, max_characters: int) -> Eventually[Step]:
    def as_step(returned: Any) -> Step:
        if not isinstance(returned, tuple | list) or len(returned) != 3:
            raise CallFailed(f"It returned {describe(returned)}. Return (observation, reward, done).")
        observation, reward, done = returned
        if not isinstance(done, bool | np.bool_ | int):
            raise CallFailed(f"Its third value is {describe(done)}. Return (observation, reward, done).")
        text = "" if observation is None else observation
        return Step(Observation.of(text, max_characters), _as_reward(reward), bool(done))

    return then(_instance.step(reply), as_step)


def call_tool(name: str, arguments: dict[str, Any], max_characters: int) -> Eventually[Observation]:
    return observe(getattr(_instance, name), arguments, max_characters)


def get_reward() -> Eventually[float | None]:
    return then(_instance.get_reward(), _as_reward)


def copy(name: str) -> Copy:
    return Copy.of(_instance, _imported[name])


def close() -> Eventually[None]:
    """Calls the instance's `close` if it has one, and then lets go of it, so that its finalisers run."""

    def let_go(_: Any) -> None:
        global _instance
        _instance = None
        sys.stdout.flush()

    return then(process.when_abandoned.pop()() if process.when_abandoned else None, let_go)


def _seed_generators(seed: int) -> None:
    """So that a run can be repeated, and so that forks do not all draw the same numbers."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)


def _as_reward(value: Any) -> float | None:
    if value is None:
        return None
    try:
        reward = math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, OverflowError):
        reward = math.nan
    if not math.isfinite(reward):
        raise CallFailed(f"Its reward is {describe(value)}. Give a finite number, or None for no score.")
    return reward
