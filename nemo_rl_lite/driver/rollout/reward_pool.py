"""Runs the rewards, one call for each group, and the tools: side by side, each with a time-out.

A failure is never a number. A sample on which any reward fails has no total, and so no part in its group's ranking.
"""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from nemo_rl_lite.config.settings import EnvConfig
from nemo_rl_lite.driver.rollout import user_calls
from nemo_rl_lite.driver.rollout.reward_retries import Call, Caller
from nemo_rl_lite.errors import RunError
from nemo_rl_lite.rewards import functions
from nemo_rl_lite.rewards.processes import start_pool

PATIENCE = 3
"""A reward ends the run when it fails on most samples of this many batches in a row, or on all of the first."""


class TrainerState(SimpleNamespace):
    """What reward functions get as `trainer_state`: `global_step`, `max_steps`, `epoch`, `max_completion_length`."""


@dataclass
class Scores:
    total: np.ndarray
    """[groups, samples]: the weighted sum, and NaN where a reward failed or none gave a score."""
    by_name: dict[str, np.ndarray]
    logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """What the functions gave to `log_metric`."""
    extras: dict[tuple[int, int], dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    """What they gave to `log_extra`, by group and sample."""
    errors: dict[tuple[int, int], str] = field(default_factory=dict)
    """Why a sample failed, by group and sample."""
    retries: int = 0
    """Calls that were made a second time."""

    @property
    def failures(self) -> int:
        """Samples on which a reward failed."""
        return len(self.errors)


class RewardPool:
    def __init__(self, settings: EnvConfig, warn: Callable[[str], None]) -> None:
        self.settings, self.warn = settings, warn
        size = settings.num_workers or max(1, min(16, len(os.sched_getaffinity(0)) // 2))
        self.pool = start_pool(size, partial(user_calls.import_all, [*settings.rewards, *settings.tools]))
        self.pool.schedule(int)  # starts the processes while the model loads
        self._caller = Caller(self.pool, size, settings.timeout_seconds)
        self._bad_batches: Counter[tuple[str, str]] = Counter()
        """By reward and split, so that a good validation does not excuse bad training, or the reverse."""
        self._first_batch = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.pool.stop()
        self.pool.join()

    def score(self, groups: Sequence[dict[str, list[Any]]], state: TrainerState, split: str = "train") -> Scores:
        """Each group holds a reward function's lists: `prompts`, `completions`, `completion_ids` and the columns."""
        shape, names = (len(groups), len(groups[0]["completions"])), self.settings.rewards
        calls = [[Call(name, group) for group in groups] for name in names]
        self._caller.run((call for of_one in calls for call in of_one), state)
        scores, each = Scores(np.zeros(shape), {}), np.full((len(names), *shape), np.nan)
        for name, of_one, result in zip(names, calls, each, strict=True):
            self._judge(name, split, of_one, _collect(of_one, result, scores), result.size)
            short = functions.short_name(name)
            scores.by_name[name if short in scores.by_name else short] = result
        self._first_batch = False
        weights = np.array(self.settings.reward_weights or [1.0] * len(names))[:, None, None]
        scores.total = np.where(np.isnan(each).all(0), np.nan, np.nansum(weights * each, 0))
        for place in scores.errors:
            scores.total[place] = np.nan
        return scores

    def call_tools(self, calls: Sequence[dict[str, Any]]) -> list[tuple[str, bool]]:
        """Each call's result as text, and whether it failed. The model reads of a failure, and may try again."""
        known, limit = {functions.short_name(name): name for name in self.settings.tools}, self.settings.timeout_seconds
        started = [self.pool.schedule(user_calls.use_tool, (known, call), timeout=limit) for call in calls]
        results = []
        for future in started:
            try:
                results.append((future.result(), False))
            except Exception as error:
                results.append((f"Error: {self._caller.explain(error)}", True))
        # JSON lets the model write half of a character, which no tokenizer takes.
        return [(text.encode(errors="replace").decode(), failed) for text, failed in results]

    def _judge(self, name: str, split: str, calls: list[Call], reasons: list[str], samples: int) -> None:
        is_bad = 2 * len(reasons) > samples
        self._bad_batches[name, split] = self._bad_batches[name, split] + 1 if is_bad else 0
        is_training = split == "train"
        summary = (
            f"The reward {name} failed on {len(reasons)} of {samples} {'' if is_training else 'validation '}samples"
        )
        if self._bad_batches[name, split] >= PATIENCE or (self._first_batch and len(reasons) == samples):
            harm = "the run cannot learn from it" if is_training else "their scores mean nothing"
            raise RunError(f"{summary}, and {harm}.\n{reasons[0].strip()}")
        if reasons:
            self.warn(f"{summary}, which are left out of their groups: {_last_line(reasons[0])}")
        elif faults := [call.faults[0] for call in calls if call.faults]:
            self.warn(f"The reward {name} scored {len(faults)} group(s) only at a second try: {_last_line(faults[0])}")


def _collect(calls: list[Call], result: np.ndarray, scores: Scores) -> list[str]:
    """Fills `result`. Returns the reason for each sample that failed."""
    reasons = []
    for group, call in enumerate(calls):
        scores.retries += bool(call.faults)
        returned = call.returned or user_calls.Returned([math.nan] * result.shape[1])
        for key, figure in returned.logged:
            scores.logged[key].append(figure)
        for at, value in enumerate(returned.values):
            scores.extras[group, at] |= {key: column[at] for key, column in returned.extras.items()}
            if value is not None and not math.isfinite(value):
                reasons.append(call.faults[-1])
                scores.errors.setdefault((group, at), f"{functions.short_name(call.name)}: {_last_line(reasons[-1])}")
            elif value is not None:
                result[group, at] = value
    return reasons


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
