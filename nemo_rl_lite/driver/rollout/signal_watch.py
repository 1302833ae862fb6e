"""Ends a run whose samples get no scores, and warns of one whose scores teach nothing."""

from collections.abc import Callable

import numpy as np

from nemo_rl_lite.algorithms.advantages import has_signal
from nemo_rl_lite.driver.rollout.reward_pool import Scores
from nemo_rl_lite.errors import RunError

MOST_UNSCORED_BATCHES = 3
MOST_FLAT_BATCHES = 10
"""Then it only warns: a hard task may need longer for its first success."""


class SignalWatch:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self.warn, self.unscored, self.flat = warn, 0, 0
        self._batches = 0
        self._have_scored: set[str] = set()

    def see(self, scores: Scores, batches_taken: int, is_last: bool) -> None:
        totals = scores.total
        has_pairs = ((~np.isnan(totals)).sum(1) > 1).any()
        self.unscored = 0 if has_pairs else self.unscored + 1
        self.flat = 0 if any(map(has_signal, totals)) else self.flat + 1
        if self.unscored >= MOST_UNSCORED_BATCHES or (is_last and self.unscored == batches_taken):
            what = "No sample got a score" if np.isnan(totals).all() else "No group had two scored samples"
            raise RunError(
                f"{what} in the last {self.unscored} batch(es), so the run cannot learn. The rewards of env.rewards "
                "failed or returned None, as the built-in ones do for a row with an empty answer."
            )
        if self.flat == MOST_FLAT_BATCHES:
            self.warn(
                f"In the last {self.flat} batches all samples of each group got the same reward, which teaches "
                "nothing. The task may be too hard or too easy. samples.jsonl shows what the rewards read."
            )
        self._warn_of_silent_rewards(scores, is_last)

    def _warn_of_silent_rewards(self, scores: Scores, is_last: bool) -> None:
        """Only a warning, as a reward may be for a rare kind of row."""
        self._batches += 1
        self._have_scored |= {name for name, values in scores.by_name.items() if not np.isnan(values).all()}
        is_due = self._batches == MOST_UNSCORED_BATCHES or (is_last and self._batches < MOST_UNSCORED_BATCHES)
        for name in scores.by_name:
            if is_due and name not in self._have_scored:
                self.warn(
                    f"The reward {name} has scored no sample in {self._batches} batch(es). Only the others count."
                )
