"""How long one more step would take, with its validation and a save after it."""

from dataclasses import dataclass

from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight.host_memory import node_bytes

BYTES_A_SECOND = 200 * 2**20
"""What a node is taken to write, until a save has been timed."""


@dataclass
class Pace:
    plan: Plan
    validation_rows: int
    longest_step: float = 0.0
    longest_validation: float | None = None

    def seconds_needed(self, validates: bool, last_save: float | None) -> float:
        """With two saves, as one that is still being written comes first."""
        save = node_bytes(self.plan).get("checkpoint", 0) / BYTES_A_SECOND if last_save is None else last_save
        return self.longest_step + validates * self._validation() + 2 * save

    def _validation(self) -> float:
        """Until one has been timed, a row is taken to cost as much as in training."""
        if self.longest_validation is not None:
            return self.longest_validation
        settings = self.plan.settings
        rows_a_step = settings.rollout.samples_per_step if settings.rollout else self.plan.batch_size
        return self.longest_step * max(1, self.validation_rows / rows_a_step)
