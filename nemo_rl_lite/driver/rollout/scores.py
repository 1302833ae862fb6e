"""Joins what the rewards and the environments have given into one reward for each sample.

A failure is never a number. A sample on which anything fails has no total, and so no part in its group's ranking.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nemo_rl_lite.config.env import EnvConfig
from nemo_rl_lite.driver.rollout.episode import Ending, Transcript
from nemo_rl_lite.driver.rollout.reward_caller import RewardCall
from nemo_rl_lite.errors import RunError
from nemo_rl_lite.rewards import functions
from nemo_rl_lite.rewards.calls import RewardOutput

MAX_FAILED_BATCHES = 3
"""A reward ends the run when it fails on most samples of this many batches in a row, or on all of the first.

An environment has to fail in all its episodes of those batches, since a model can learn to break it in some.
"""


@dataclass(frozen=True)
class ScoredGroup:
    """One prompt's finished episodes."""

    transcripts: list[Transcript]
    calls: list[RewardCall]
    """One for each reward, on the episodes that did not fail. Empty if all did."""

    @property
    def sound(self) -> list[int]:
        return [index for index, transcript in enumerate(self.transcripts) if not transcript.error]


@dataclass
class Scores:
    """The rewards of one batch of groups."""

    total: np.ndarray
    """[groups, samples]: the weighted sum, and NaN where something failed or nothing gave a score."""
    by_name: dict[str, np.ndarray]
    """[groups, samples]: each reward's and each environment's own scores, before any weight."""
    logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """What the functions gave to `log_metric`."""
    extras: dict[tuple[int, int], dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    """What they gave to `log_extra`, by group and sample."""
    errors: dict[tuple[int, int], str] = field(default_factory=dict)
    """Why a reward failed on a sample, by group and sample."""
    retries: int = 0
    """Calls that were made a second time."""

    @property
    def failures(self) -> int:
        """Samples on which a reward failed."""
        return len(self.errors)


class ScoreKeeper:
    """Adds up each batch, warns of its failures, and ends a run in which they do not stop."""

    def __init__(self, config: EnvConfig, warn: Callable[[str], None]) -> None:
        self._config = config
        self._warn = warn
        self._failed_batches: Counter[tuple[str, str]] = Counter()
        """By what failed and by split, so that a good validation does not excuse bad training, or the reverse."""
        self._is_first_batch = True
        self._warned_of_room: set[str] = set()

    def add_up(self, groups: Sequence[ScoredGroup], split: str = "train") -> Scores:
        config = self._config
        shape = (len(groups), len(groups[0].transcripts))
        scores = Scores(np.zeros(shape), {})
        from_environments = self._environment_rewards(groups, scores, split)
        weighted = [from_environments]
        for index, (name, weight) in enumerate(config.weighted_rewards):
            values = np.full(shape, np.nan)
            errors = _collect(groups, index, name, values, scores)
            self._report_reward(name, split, groups, index, errors)
            short_name = functions.short_name(name)
            scores.by_name[name if short_name in scores.by_name else short_name] = values
            weighted.append(weight * values)
        self._is_first_batch = False

        scores.total = np.nansum(weighted, axis=0)
        scores.total[np.isnan(weighted).all(axis=0)] = np.nan
        for group, sample in scores.errors:
            scores.total[group, sample] = np.nan
        return scores

    def _environment_rewards(self, groups: Sequence[ScoredGroup], scores: Scores, split: str) -> np.ndarray:
        rewards = np.array([[transcript.environment_reward for transcript in group.transcripts] for group in groups])
        names = np.array([group.transcripts[0].prompt.environment for group in groups])
        for name in self._config.environments:
            is_its = names == name
            episodes = [one for group, its in zip(groups, is_its, strict=True) if its for one in group.transcripts]
            if not episodes:
                continue
            if not np.isnan(rewards[is_its]).all():
                scores.by_name[name] = np.where(is_its[:, None], rewards, np.nan)
            self._report_environment(name, split, episodes, is_whole_batch=bool(is_its.all()))
        return rewards

    def _report_environment(self, name: str, split: str, episodes: list[Transcript], is_whole_batch: bool) -> None:
        kind = "episodes" if split == "train" else "validation episodes"
        errors = [episode.error for episode in episodes if episode.error]
        summary = f"The environment {name} failed in {len(errors)} of {len(episodes)} {kind}"
        all_failed = len(errors) == len(episodes)
        if self._keeps_failing(f"environment {name}", split, all_failed, all_failed and is_whole_batch):
            raise RunError(f"{summary}, and {_harm(split)}.\n{errors[0].strip()}")
        if errors:
            self._warn(f"{summary}, which are left out of their groups: {brief(errors[0])}")
        overlong = [episode for episode in episodes if episode.ending == Ending.OUT_OF_ROOM]
        if overlong and name not in self._warned_of_room:
            self._warned_of_room.add(name)
            self._warn(
                f"In {len(overlong)} of {len(episodes)} {kind}, what {name} returned did not fit into "
                "policy.max_total_sequence_length. They end there, and overlong_observations counts them."
            )
        not_closed = [episode.close_error for episode in episodes if episode.close_error]
        if not_closed:
            self._warn(f"The environment {name} did not close after {len(not_closed)} {kind}: {brief(not_closed[0])}")

    def _report_reward(
        self, name: str, split: str, groups: Sequence[ScoredGroup], index: int, errors: list[str]
    ) -> None:
        """Warns of one reward's failures in a batch, or ends the run. `errors` has one for each failed sample."""
        samples = sum(len(group.sound) for group in groups)
        kind = "samples" if split == "train" else "validation samples"
        summary = f"The reward {name} failed on {len(errors)} of {samples} {kind}"
        if self._keeps_failing(name, split, len(errors) > samples / 2, len(errors) == samples > 0):
            raise RunError(f"{summary}, and {_harm(split)}.\n{errors[0].strip()}")
        retried = [group.calls[index] for group in groups if group.calls and group.calls[index].errors]
        if errors:
            self._warn(f"{summary}, which are left out of their groups: {last_line(errors[0])}")
        elif retried:
            cause = last_line(retried[0].errors[0])
            self._warn(f"The reward {name} scored {len(retried)} group(s) only at a second try: {cause}")

    def _keeps_failing(self, subject: str, split: str, has_failed: bool, has_failed_wholly: bool) -> bool:
        in_a_row = self._failed_batches[subject, split] + 1 if has_failed else 0
        self._failed_batches[subject, split] = in_a_row
        return in_a_row >= MAX_FAILED_BATCHES or (self._is_first_batch and has_failed_wholly)


def _collect(groups: Sequence[ScoredGroup], index: int, name: str, values: np.ndarray, scores: Scores) -> list[str]:
    """Copies one reward's outputs to `values` [groups, samples] and `scores`. Returns each failed sample's error."""
    errors = []
    for group_index, group in enumerate(groups):
        if not group.calls:
            continue
        call = group.calls[index]
        if call.errors:
            scores.retries += 1
        output = call.output or RewardOutput([math.nan] * len(group.sound))
        for key, metric in output.logged:
            scores.logged[key].append(metric)
        for at, (sample, value) in enumerate(zip(group.sound, output.values, strict=True)):
            place = (group_index, sample)
            scores.extras[place] |= {key: column[at] for key, column in output.extras.items()}
            if value is None:
                continue
            if math.isfinite(value):
                values[place] = value
            else:
                error = output.errors.get(at) or call.errors[-1]
                errors.append(error)
                scores.errors.setdefault(place, f"{functions.short_name(name)}: {last_line(error)}")
    return errors


def _harm(split: str) -> str:
    return "the run cannot learn from it" if split == "train" else "their scores mean nothing"


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def brief(error: str) -> str:
    """Returns an episode's error without its traceback: the method that failed, and how."""
    method, _, rest = error.partition("\n")
    return f"{method} {last_line(rest)}"[:400]
