"""How long one more step would take, with its validation and a save after it."""

from dataclasses import dataclass

from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight.host_memory import node_bytes

ASSUMED_WRITE_SPEED = 200 * 2**20
"""The bytes a second that a node is taken to write, until a save has been timed."""


@dataclass
class Pace:
    """The longest times seen so far, from which the loop tells whether one more step fits a wall-clock budget."""

    plan: Plan
    validation_rows: int
    longest_step: float = 0.0
    longest_validation: float | None = None

    def seconds_needed(self, validates: bool, last_save: float | None) -> float:
        """Counts two saves, since one that is still being written comes first."""
        save = last_save
        if save is None:
            save = node_bytes(self.plan).get("checkpoint", 0) / ASSUMED_WRITE_SPEED
        validation = self._validation_seconds() if validates else 0.0
        lag = self.plan.settings.rollout and self.plan.settings.rollout.lag
        steps = 2 if lag and not lag.in_flight else 1  # with a fixed lag, a save waits for the batch that is sampled
        return steps * self.longest_step + validation + 2 * save

    def _validation_seconds(self) -> float:
        """Until one has been timed, a row is taken to cost as much as in training."""
        if self.longest_validation is not None:
            return self.longest_validation
        rollout = self.plan.settings.rollout
        rows_a_step = (
            rollout.samples_per_step / rollout.val_num_generations_per_prompt if rollout else self.plan.batch_size
        )
        return self.longest_step * max(1, self.validation_rows / rows_a_step)
