"""When batches start, and when the samplers get new weights, if sampling runs ahead of training.

Steps take the batches in their order, as without a lag, and each waits for all of its batch. So no prompt is dropped or
put off for being slow. A batch starts when the one that is `lag.steps` before it is taken, and every step takes at
least one, so no token is more than `lag.steps` old when it is trained.
"""

from typing import Protocol

from nemo_rl_lite.algorithms.base import Lag


class Sampling[Batch](Protocol):
    """The samplers, real or simulated."""

    @property
    def is_behind(self) -> bool:
        """Whether the trainers have newer weights."""

    def start(self, number: int, steps_ahead: int) -> Batch:
        """Returns at once. Batches count from 1."""

    def wait_until_sampled(self, batch: Batch) -> None:
        """Waits until its episodes will take no more turns. Their rewards may take longer."""

    def update_weights(self) -> None: ...


class RunAhead[Batch]:
    """Keeps the batches that have started."""

    def __init__(self, lag: Lag, sampling: Sampling[Batch]) -> None:
        self.started: dict[int, Batch] = {}
        """By number."""
        self._lag = lag
        self._sampling = sampling

    def update_weights(self) -> None:
        """With a fixed lag, all that has started is first sampled to its end."""
        if not self._sampling.is_behind:
            return
        if not self._lag.in_flight:
            for batch in self.started.values():
                self._sampling.wait_until_sampled(batch)
        self._sampling.update_weights()

    def take(self, number: int, last_number: int | None) -> Batch:
        """Returns a batch, which may not have ended, and starts those after it, though none after `last_number`."""
        self.update_weights()
        furthest = number + self._lag.steps
        for later in range(number, min(furthest, last_number or furthest) + 1):
            if later not in self.started:
                self.started[later] = self._sampling.start(later, steps_ahead=later - number)
        return self.started[number]

    def forget_up_to(self, number: int) -> None:
        self.started = {later: batch for later, batch in self.started.items() if later > number}
