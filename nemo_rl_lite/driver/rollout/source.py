"""The rollouts of a training run, as an algorithm gets them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from nemo_rl_lite.data.prepare import PreparedData
from nemo_rl_lite.driver.dataloader import DataLoader
from nemo_rl_lite.driver.rollout.episode import Ending
from nemo_rl_lite.driver.rollout.metrics import rollout_metrics, sample_lines
from nemo_rl_lite.driver.rollout.reward_monitor import RewardMonitor
from nemo_rl_lite.driver.rollout.runner import RolloutRunner, Rollouts
from nemo_rl_lite.driver.step_metrics import StepMetrics
from nemo_rl_lite.driver.tracking.console import warn

TRAINING_STREAM = 0
VALIDATION_STREAM = 1
"""Validation has the same seeds each time, so that its curve shows the model's change alone."""


class RolloutSource:
    """Takes prompts from the loader, seeds their samples, and watches that the rewards give a signal."""

    def __init__(self, runner: RolloutRunner, data: PreparedData, loader: DataLoader) -> None:
        settings = runner.policy.plan.settings
        assert settings.rollout
        self.max_completion_length = runner.max_completion_length
        self._runner = runner
        self._data = data
        self._loader = loader
        self._group_size = settings.rollout.num_generations_per_prompt
        self._validation_group_size = settings.rollout.val_num_generations_per_prompt
        self._max_turns = settings.rollout.max_rollout_turns
        self._logged_samples = settings.logger.num_samples_per_step
        self._reward_monitor = RewardMonitor(warn) if settings.algorithm_class.learns_from_rewards else None
        self._has_rewards = settings.env.gives_rewards
        self._algorithm = settings.algorithm

    def sample(self, step: int, metrics: StepMetrics) -> Rollouts:
        """Samples and scores a group for each prompt of the next batch."""
        loader = self._loader
        progress = self._progress(step - 1, loader.taken)
        prompts = [self._data.train.prompt(row) for row in loader.next_batch()]
        rollouts = self._runner.run(prompts, self._group_size, [TRAINING_STREAM, loader.taken], progress, metrics)
        self._check(rollouts, step, loader.taken, loader.ends_with(step))
        return rollouts

    def log(
        self, sampled: Sequence[Rollouts], metrics: StepMetrics, advantages: Mapping[int, np.ndarray] | None = None
    ) -> None:
        """Adds `train/reward` and its like over all that a step sampled, and some samples of the first batch.

        `advantages` holds those of the first batch's groups that were trained on, by index.
        """
        metrics.values |= rollout_metrics(sampled, "train", self._data.train.is_mix, self._has_rewards)
        metrics.samples += sample_lines(sampled[0], self._logged_samples, "train", advantages)

    def validate(self, step: int, rows: Sequence[int], metrics: StepMetrics) -> Rollouts:
        """Samples for each of these rows, and adds `val/reward` and its like."""
        validation = self._data.validation
        assert validation
        prompts = [validation.prompt(row) for row in rows]
        progress = self._progress(step, self._loader.taken)
        rollouts = self._runner.run(
            prompts, self._validation_group_size, [VALIDATION_STREAM], progress, split="validation"
        )
        metrics.values |= rollout_metrics([rollouts], "val", validation.is_mix, self._has_rewards)
        metrics.samples += sample_lines(rollouts, self._logged_samples, "validation")
        return rollouts

    def prepare_to_save(self) -> None:
        """Waits for all that `save` should write."""

    def save(self, checkpoint: Path, batches_taken: int) -> None:
        """Adds the batches that were sampled ahead and cannot be sampled again. Here there are none."""

    def load(self, checkpoint: Path, batches_taken: int) -> None:
        """Takes up what `save` wrote."""

    def close(self) -> None:
        self._runner.close()

    def _check(self, rollouts: Rollouts, step: int, number: int, is_last: bool) -> None:
        if self._reward_monitor:
            self._reward_monitor.check(rollouts.scores, number, is_last)
        if step == 1 and self._max_turns == 1:
            _warn_of_single_turns(rollouts, self._algorithm)

    def _progress(self, steps_done: int, batches_taken: int) -> dict[str, float]:
        loader = self._loader
        return {"global_step": steps_done, "max_steps": loader.steps, "epoch": batches_taken / loader.per_epoch}


def _warn_of_single_turns(rollouts: Rollouts, algorithm: str) -> None:
    if any(transcript.ending == Ending.OUT_OF_TURNS for group in rollouts.groups for transcript in group):
        warn(f"The environment has more to say, but {algorithm}.max_rollout_turns=1 ends each episode after one turn.")
