"""`env.environment=reasoning_gym`: each row's `seed` makes one problem of a reasoning-gym task."""

from collections.abc import Mapping
from typing import Any

import reasoning_gym
from reasoning_gym.utils import extract_answer

from nemo_rl_lite.errors import UserError
from nemo_rl_lite.replies import parse

INSTRUCTION = "\n\nPut your final answer between <answer> and </answer>."


class ReasoningGym:
    """One question and one reply, which the task's own verifier scores."""

    def __init__(self, task: str, config: Mapping[str, Any] | None = None, instruction: str = INSTRUCTION) -> None:
        """`config` holds the task's own settings, such as its difficulty."""
        self._task = task
        self._config = dict(config or {})
        self._instruction = instruction

    @staticmethod
    def _check(task: str, config: Mapping[str, Any] | None = None, **_: Any) -> None:
        try:
            reasoning_gym.create_dataset(task, size=1, seed=0, **(config or {}))
        except (ValueError, TypeError, AssertionError) as error:
            raise UserError(f"reasoning-gym refuses the task or its config: {error}") from None

    def reset(self, seed: int | str, **_: Any) -> str:
        self._dataset = reasoning_gym.create_dataset(self._task, size=1, seed=int(seed), **self._config)
        self._problem = self._dataset[0]
        return self._problem["question"].rstrip() + self._instruction

    def step(self, reply: str) -> tuple[str, float, bool]:
        """Without the tags, the whole reply is the answer. Reasoning is never part of it."""
        answer = parse(reply).answer
        return "", self._dataset.score_answer(extract_answer(answer) or answer, self._problem), True
