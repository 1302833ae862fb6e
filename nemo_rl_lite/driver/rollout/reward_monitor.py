"""Ends a run whose samples get no scores, and warns of one whose scores teach nothing."""

from collections.abc import Callable

import numpy as np

from nemo_rl_lite.algorithms.advantages import has_signal
from nemo_rl_lite.driver.rollout.scores import Scores
from nemo_rl_lite.errors import RunError

MAX_UNSCORED_BATCHES = 3
MAX_ZERO_ADVANTAGE_BATCHES = 10
"""After this many it only warns: a hard task may need longer for its first success."""


class RewardMonitor:
    """Follows the scores of the training batches, and counts those in a row that give no learning signal."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._batches = 0
        self._unscored_batches = 0
        self._zero_advantage_batches = 0
        self._rewards_that_scored: set[str] = set()

    def check(self, scores: Scores, batches_taken: int, is_last: bool) -> None:
        """Takes one batch's scores. `batches_taken` also counts the batches from before a resume."""
        self._batches += 1
        self._check_scored(scores.total, batches_taken, is_last)
        self._check_advantages(scores.total)
        self._check_each_reward(scores, is_last)

    def _check_scored(self, totals: np.ndarray, batches_taken: int, is_last: bool) -> None:
        scored_in_group = np.count_nonzero(~np.isnan(totals), axis=1)
        if scored_in_group.max() >= 2:
            self._unscored_batches = 0
        else:
            self._unscored_batches += 1
        is_whole_run = is_last and self._unscored_batches == batches_taken
        if self._unscored_batches >= MAX_UNSCORED_BATCHES or is_whole_run:
            what = "No group had two scored samples" if scored_in_group.any() else "No sample got a score"
            raise RunError(
                f"{what} in the last {self._unscored_batches} batch(es), so the run cannot learn. The rewards or "
                "the environment failed or returned None, as the built-in rewards do for a row with an empty answer."
            )

    def _check_advantages(self, totals: np.ndarray) -> None:
        if any(has_signal(group) for group in totals):
            self._zero_advantage_batches = 0
        else:
            self._zero_advantage_batches += 1
        if self._zero_advantage_batches == MAX_ZERO_ADVANTAGE_BATCHES:
            self._warn(
                f"In the last {MAX_ZERO_ADVANTAGE_BATCHES} batches all samples of each group got the same reward, "
                "which teaches nothing. The task may be too hard or too easy. samples.jsonl shows what the rewards "
                "read."
            )

    def _check_each_reward(self, scores: Scores, is_last: bool) -> None:
        """Warns once of a reward that has given no score. That is no error, as it may be for a rare kind of row."""
        for name, values in scores.by_name.items():
            if not np.isnan(values).all():
                self._rewards_that_scored.add(name)
        is_due = self._batches == MAX_UNSCORED_BATCHES or (is_last and self._batches < MAX_UNSCORED_BATCHES)
        for name in scores.by_name:
            if is_due and name not in self._rewards_that_scored:
                self._warn(
                    f"The reward {name} has scored no sample in {self._batches} batch(es). Only the others count."
                )
