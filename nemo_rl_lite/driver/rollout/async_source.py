"""The rollouts of a run in which sampling runs ahead of training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nemo_rl_lite.data.prepare import PreparedData
from nemo_rl_lite.driver.dataloader import DataLoader
from nemo_rl_lite.driver.rollout import stored_rollouts
from nemo_rl_lite.driver.rollout.episode import VERSIONS
from nemo_rl_lite.driver.rollout.pooled_runner import Play, PooledRunner
from nemo_rl_lite.driver.rollout.run_ahead import RunAhead
from nemo_rl_lite.driver.rollout.runner import Rollouts
from nemo_rl_lite.driver.rollout.source import TRAINING_STREAM, RolloutSource
from nemo_rl_lite.driver.step_metrics import StepMetrics
from nemo_rl_lite.driver.tracking.console import warn
from nemo_rl_lite.errors import RunError


@dataclass
class _Started:
    """One batch of prompts."""

    number: int
    step: int
    """The latest that may take it."""
    state: Play | Rollouts
    failure: RunError | None = None

    @property
    def sampled_episodes(self) -> int:
        return self.state.turns.ended_episodes if isinstance(self.state, Play) else len(self.state.batch)


class AsyncSource(RolloutSource):
    """Gives each step the batches that it would get without a lag, but has started them earlier."""

    _runner: PooledRunner

    def __init__(self, runner: PooledRunner, data: PreparedData, loader: DataLoader) -> None:
        super().__init__(runner, data, loader)
        settings = runner.policy.plan.settings
        assert settings.rollout and settings.rollout.lag
        self._lag = settings.rollout.lag
        self._training = runner.policy.training
        self._ahead = RunAhead[_Started](self._lag, self)
        self._stores_batches = settings.checkpointing.enabled and not self._lag.in_flight
        """The weights that sampled them are in no checkpoint, so a fixed lag cannot sample them again."""
        self._step = 0
        self._metrics = StepMetrics(runner.policy.plan.model)

    def sample(self, step: int, metrics: StepMetrics) -> Rollouts:
        loader = self._loader
        if step != self._step:
            self._ahead.forget_up_to(loader.taken)
            metrics.values["perf/queued_samples"] = sum(one.sampled_episodes for one in self._ahead.started.values())
        self._step = step
        self._metrics = metrics
        loader.taken += 1
        started = self._ahead.take(loader.taken, self._last_number())
        with metrics.timed("sampling"):
            rollouts = self._finish(started)
        metrics.count_forward(rollouts.batch)
        return rollouts

    def log(
        self, sampled: Sequence[Rollouts], metrics: StepMetrics, advantages: Mapping[int, np.ndarray] | None = None
    ) -> None:
        """A sample is as old as its first token."""
        super().log(sampled, metrics, advantages)
        batches = [rollouts.batch for rollouts in sampled]
        versions = np.concatenate(
            [batch.token_values[VERSIONS][batch.starts + batch.prompt_lengths] for batch in batches]
        )
        ages = self._training.steps_done - versions
        metrics.values["train/trajectory_age_mean"] = float(ages.mean())
        metrics.values["train/trajectory_age_max"] = int(ages.max())

    def validate(self, step: int, rows: Sequence[int], metrics: StepMetrics) -> Rollouts:
        self._ahead.update_weights()
        return super().validate(step, rows, metrics)

    def prepare_to_save(self) -> None:
        if not self._stores_batches:
            return
        loader = self._loader
        for started in self._ahead.started.values():
            if started.failure:
                return
            try:
                self._finish(started)
            except RunError as error:
                if started.step <= loader.steps and started.number <= (loader.limit or started.number):
                    raise
                started.failure = error
                warn(f"A batch that only a longer run needs has failed, and checkpoints will lack it: {error}")
                return

    def save(self, checkpoint: Path, batches_taken: int) -> None:
        for number, started in self._ahead.started.items():
            if self._stores_batches and number > batches_taken and isinstance(started.state, Rollouts):
                stored_rollouts.write(started.state, stored_rollouts.file_of(checkpoint, number))

    def load(self, checkpoint: Path, batches_taken: int) -> None:
        if self._lag.in_flight:
            return
        for number in range(batches_taken + 1, batches_taken + self._lag.steps + 1):
            file = stored_rollouts.file_of(checkpoint, number)
            if not file.is_file():
                warn(
                    f"{checkpoint} was saved after an error, without all batches that had been sampled ahead. The "
                    "others are sampled again with its own weights, so the run will differ from an unbroken one."
                )
                return
            self._ahead.started[number] = _Started(number, 0, stored_rollouts.read(file))

    # What `RunAhead` calls.

    @property
    def is_behind(self) -> bool:
        return self._runner.samplers.is_behind

    def start(self, number: int, steps_ahead: int) -> _Started:
        step = self._step + steps_ahead
        prompts = [self._data.train.prompt(row) for row in self._loader.batch(number)]
        progress = self._progress(step - 1, number - 1) | {"max_steps": max(step, self._loader.steps)}
        return _Started(
            number, step, self._runner.start(prompts, self._group_size, [TRAINING_STREAM, number], progress)
        )

    def wait_until_sampled(self, batch: _Started) -> None:
        if isinstance(batch.state, Play):
            with self._metrics.timed("sampling"):
                self._runner.samplers.wait(batch.state.turns.all_sampled)

    def update_weights(self) -> None:
        with self._metrics.timed("weight_update"):
            self._runner.samplers.update_weights()

    def _finish(self, started: _Started) -> Rollouts:
        if started.failure:
            raise started.failure
        if isinstance(started.state, Play):
            rollouts = self._runner.finish(started.state)
            is_last = started.step == self._loader.steps or started.number == self._loader.limit
            self._check(rollouts, started.step, started.number, is_last)
            started.state = rollouts
        return started.state

    def _last_number(self) -> int | None:
        """Returns the last batch that is sure to be needed. The last checkpoint needs more, for a longer run."""
        loader = self._loader
        if self._stores_batches:
            return None
        by_steps = loader.taken + loader.steps - self._step
        return min(by_steps, loader.limit or by_steps)
