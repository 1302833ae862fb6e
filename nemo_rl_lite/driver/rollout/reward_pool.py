"""Runs the rewards, one call for each group, and the tools: side by side, each with a time-out.

A failure is never a number. A sample on which any reward fails has no total, and so no part in its group's ranking.
"""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from nemo_rl_lite.config.settings import EnvConfig
from nemo_rl_lite.driver.rollout import user_calls
from nemo_rl_lite.driver.rollout.reward_retries import RewardCall, RewardScheduler
from nemo_rl_lite.errors import RunError
from nemo_rl_lite.rewards import functions
from nemo_rl_lite.rewards.processes import start_pool

MAX_DEFAULT_PROCESSES = 16
MAX_FAILED_BATCHES = 3
"""A reward ends the run when it fails on most samples of this many batches in a row, or on all of the first."""


class TrainerState(SimpleNamespace):
    """What reward functions get as `trainer_state`: `global_step`, `max_steps`, `epoch`, `max_completion_length`."""


@dataclass
class Scores:
    """The rewards of one batch of groups."""

    total: np.ndarray
    """[groups, samples]: the weighted sum, and NaN where a reward failed or none gave a score."""
    by_name: dict[str, np.ndarray]
    """[groups, samples]: each reward's own scores, before its weight."""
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
    """The processes that run the functions of `env.rewards` and `env.tools`. Use it as a context manager."""

    def __init__(self, settings: EnvConfig, warn: Callable[[str], None]) -> None:
        self._settings = settings
        self._warn = warn
        half_the_cores = max(1, len(os.sched_getaffinity(0)) // 2)
        size = settings.num_workers or min(half_the_cores, MAX_DEFAULT_PROCESSES)
        self._pool = start_pool(size, partial(user_calls.import_all, [*settings.rewards, *settings.tools]))
        self._pool.schedule(int)  # starts the processes while the model loads
        self._scheduler = RewardScheduler(self._pool, size, settings.timeout_seconds)
        self._failed_batches: Counter[tuple[str, str]] = Counter()
        """By reward and split, so that a good validation does not excuse bad training, or the reverse."""
        self._is_first_batch = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.stop()
        self._pool.join()

    def score(self, groups: Sequence[dict[str, list[Any]]], state: TrainerState, split: str = "train") -> Scores:
        """Scores groups that each hold a reward's lists: `prompts`, `completions`, `completion_ids` and the columns."""
        names = self._settings.rewards
        calls_by_reward = [[RewardCall(name, group) for group in groups] for name in names]
        self._scheduler.run(chain.from_iterable(calls_by_reward), state)

        shape = (len(groups), len(groups[0]["completions"]))
        scores = Scores(np.zeros(shape), {})
        values_by_reward = np.full((len(names), *shape), np.nan)
        for name, calls, values in zip(names, calls_by_reward, values_by_reward, strict=True):
            errors = _collect(calls, values, scores)
            self._report_failures(name, split, calls, errors, values.size)
            short_name = functions.short_name(name)
            scores.by_name[name if short_name in scores.by_name else short_name] = values
        self._is_first_batch = False

        weights = np.array(self._settings.reward_weights or [1.0] * len(names))
        scores.total = np.nansum(weights[:, None, None] * values_by_reward, axis=0)
        scores.total[np.isnan(values_by_reward).all(axis=0)] = np.nan
        for group, sample in scores.errors:
            scores.total[group, sample] = np.nan
        return scores

    def call_tools(self, calls: Sequence[dict[str, Any]]) -> list[tuple[str, bool]]:
        """Returns each call's result as text, and whether it failed. The model reads the error, and may try again."""
        tools = {functions.short_name(name): name for name in self._settings.tools}
        timeout = self._settings.timeout_seconds
        futures = [self._pool.schedule(user_calls.call_tool, (tools, call), timeout=timeout) for call in calls]
        results = []
        for future in futures:
            try:
                results.append((future.result(), False))
            except Exception as error:
                results.append((f"Error: {self._scheduler.explain(error)}", True))
        # JSON lets the model write a lone surrogate, which no tokenizer takes.
        return [(text.encode(errors="replace").decode(), failed) for text, failed in results]

    def _report_failures(self, name: str, split: str, calls: list[RewardCall], errors: list[str], samples: int) -> None:
        """Warns of one reward's failures in a batch, or ends the run. `errors` has one for each failed sample."""
        if len(errors) > samples / 2:
            self._failed_batches[name, split] += 1
        else:
            self._failed_batches[name, split] = 0
        kind = "samples" if split == "train" else "validation samples"
        summary = f"The reward {name} failed on {len(errors)} of {samples} {kind}"
        has_never_worked = self._is_first_batch and len(errors) == samples
        if has_never_worked or self._failed_batches[name, split] >= MAX_FAILED_BATCHES:
            harm = "the run cannot learn from it" if split == "train" else "their scores mean nothing"
            raise RunError(f"{summary}, and {harm}.\n{errors[0].strip()}")
        retried = [call for call in calls if call.errors]
        if errors:
            self._warn(f"{summary}, which are left out of their groups: {_last_line(errors[0])}")
        elif retried:
            cause = _last_line(retried[0].errors[0])
            self._warn(f"The reward {name} scored {len(retried)} group(s) only at a second try: {cause}")


def _collect(calls: list[RewardCall], values: np.ndarray, scores: Scores) -> list[str]:
    """Copies one reward's outputs to `values` [groups, samples] and `scores`. Returns each failed sample's error."""
    errors = []
    group_size = values.shape[1]
    for group, call in enumerate(calls):
        if call.errors:
            scores.retries += 1
        output = call.output or user_calls.RewardOutput([math.nan] * group_size)
        for key, metric in output.logged:
            scores.logged[key].append(metric)
        for sample, value in enumerate(output.values):
            scores.extras[group, sample] |= {key: column[sample] for key, column in output.extras.items()}
            if value is None:
                continue
            if math.isfinite(value):
                values[group, sample] = value
            else:
                error = call.errors[-1]
                errors.append(error)
                scores.errors.setdefault((group, sample), f"{functions.short_name(call.name)}: {_last_line(error)}")
    return errors


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
