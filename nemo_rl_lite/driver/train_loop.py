"""The one training loop. However it ends, it saves the finished steps if the workers still can."""

import math
import time
from contextlib import nullcontext, suppress
from typing import Any

from nemo_rl_lite.algorithms.base import Algorithm
from nemo_rl_lite.driver.checkpoint_manager import CheckpointManager, Progress
from nemo_rl_lite.driver.pace import Pace
from nemo_rl_lite.driver.samplers.balance import BalanceMonitor
from nemo_rl_lite.driver.step_metrics import StepMetrics
from nemo_rl_lite.driver.stop_requests import StopRequests
from nemo_rl_lite.driver.tracking.console import say, warn
from nemo_rl_lite.driver.tracking.log import RunLogger
from nemo_rl_lite.errors import RunError, Saved, Stopped, UserError, WorkerLost

MOST_SKIPPED_STEPS = 3
SAVE_PATIENCE_SECONDS = 30
"""After a worker's error, the wait for a checkpoint that has stopped growing."""
LOST_WORKER_PATIENCE_SECONDS = 1
"""The same wait after a worker has died, when a checkpoint is seldom finished."""


def train(
    algorithm: Algorithm[Any], progress: Progress, log: RunLogger, checkpoints: CheckpointManager, stop: StopRequests
) -> Progress:
    """Returns after the last step, which it leaves to the caller to save."""
    loop = _Loop(algorithm, progress, log, checkpoints, stop)
    try:
        loop.run()
    except (Stopped, KeyboardInterrupt):
        raise
    except BaseException as error:  # a closed pipe makes the console raise SystemExit
        loop.save_after_error(error)
        raise
    return loop.progress


class _Loop:
    """Steps, validates, logs and saves, until the data ends or a stop is asked for."""

    def __init__(
        self,
        algorithm: Algorithm[Any],
        progress: Progress,
        log: RunLogger,
        checkpoints: CheckpointManager,
        stop: StopRequests,
    ) -> None:
        self.algorithm = algorithm
        self.progress = progress
        self.log = log
        self.checkpoints = checkpoints
        self.stop = stop
        self.policy = algorithm.policy
        self.loader = algorithm.loader
        self.settings = algorithm.policy.plan.settings
        validation = algorithm.data.validation
        self.validation_rows = validation.first(self.settings.loop.max_val_samples) if validation else ()
        self.pace = Pace(self.policy.plan, len(self.validation_rows))
        self.balance = BalanceMonitor(self.policy.plan, self.policy.samplers) if self.policy.samplers else None
        self.updates = self.policy.training.updates
        """The updates made when `progress` was reached. After any more, the weights belong to no finished step."""

    def run(self) -> None:
        saving = self.settings.checkpointing
        loader = self.loader
        loader.taken = self.progress.batches_taken
        self.policy.training.steps_done = self.progress.step
        if self.progress.step == 0 and self.settings.loop.val_at_start:
            self._validate_and_log(0, StepMetrics(self.policy.plan.model))
        while not loader.ends_with(self.progress.step):
            step = self.progress.step + 1
            self._take_step(step)
            _check_progress(self.progress, saving.metric_name)
            if self.balance:
                self.balance.advise(is_last=loader.ends_with(step))
            if loader.ends_with(step):
                return
            reason = self._reason_to_stop(step)
            if saving.enabled and (reason or step % saving.save_period == 0):
                self.checkpoints.prepare_to_save()
                self.checkpoints.save(self.policy, self.progress)
            self.checkpoints.finalize_pending_save(self.policy, wait=bool(reason))
            if reason:
                stopped = f"Stopped after step {step} of {loader.steps}, {reason}."
                if saving.enabled:
                    raise Saved(f"{stopped} The same command goes on from there.")
                raise Stopped(f"{stopped} Checkpointing is off.")

    def save_after_error(self, error: BaseException) -> None:
        """Saves the finished steps if it can. Nothing is pruned: the newest weights may be what went wrong."""
        checkpoints = self.checkpoints
        policy = self.policy
        if policy.workers.is_sound:
            with suppress(RunError):  # the save below takes its place
                checkpoints.finalize_pending_save(policy, wait=True, prunes=False)
        is_unsaved = self.settings.checkpointing.enabled and self.progress.step > checkpoints.newest_step
        if is_unsaved and policy.workers.is_sound and policy.training.updates == self.updates:
            try:
                checkpoints.save(policy, self.progress)
                checkpoints.finalize_pending_save(policy, wait=True, prunes=False)
            except RunError as failure:
                warn(f"Step {self.progress.step} could not be saved: {failure}")
        is_lost = isinstance(error, WorkerLost)
        checkpoints.wait_while_growing(LOST_WORKER_PATIENCE_SECONDS if is_lost else SAVE_PATIENCE_SECONDS)
        if checkpoints.newest_step:
            say(f"The run is saved up to step {checkpoints.newest_step}.")

    def _reason_to_stop(self, step: int) -> str | None:
        if not self.stop.deadline:  # timing the last save reads the disk, and only a budget needs that
            return self.stop.reason()
        needed = self.pace.seconds_needed(self._validates(step + 1), self.checkpoints.last_save_seconds())
        return self.stop.reason(needed)

    def _take_step(self, step: int) -> None:
        rate = self.loader.learning_rate(step)
        profile = self.log.folder / "profiles" / f"step_{step}.json"
        is_profiled = step in self.settings.logger.profile_steps
        with self.policy.training.profiled(profile) if is_profiled else nullcontext():
            metrics = StepMetrics(self.policy.plan.model)
            metrics.values["train/lr"] = rate
            if self.balance:
                self.balance.start_step()
            self.algorithm.step(step, rate, metrics)
            metrics.close(self.policy.training.peak_flops)
            if self.balance:
                self.balance.end_step(metrics.values)
        self.policy.training.steps_done = step
        is_applied = math.isfinite(metrics.values["train/grad_norm"])
        skipped_in_a_row = 0 if is_applied else self.progress.skipped_in_a_row + 1
        self.progress = Progress(step, self.loader.taken, skipped_in_a_row, metrics.values)
        self.updates = self.policy.training.updates
        self.pace.longest_step = max(self.pace.longest_step, metrics.values["time/step"])
        if self._validates(step):
            self._validate_and_log(step, metrics)
        else:
            self.log.step(step, metrics.values, metrics.samples)

    def _validate_and_log(self, step: int, metrics: StepMetrics) -> None:
        started = time.perf_counter()
        try:
            self.algorithm.validate(step, self.validation_rows, metrics)
        finally:
            if metrics.values:  # the step is finished, even if its validation failed
                self.log.step(step, metrics.values, metrics.samples)
        self.pace.longest_validation = max(self.pace.longest_validation or 0, time.perf_counter() - started)

    def _validates(self, step: int) -> bool:
        loop = self.settings.loop
        is_due = loop.val_period > 0 and step % loop.val_period == 0 and step >= loop.val_start_at
        is_due_at_end = self.loader.ends_with(step) and loop.val_at_end is not False
        return bool(self.validation_rows) and (is_due or is_due_at_end)


def _check_progress(progress: Progress, metric_name: str | None) -> None:
    if progress.skipped_in_a_row >= MOST_SKIPPED_STEPS:
        raise RunError(
            f"The gradient was not finite in the last {progress.skipped_in_a_row} steps, which changed no weight. "
            "A lower policy.optimizer.lr may help."
        )
    phases = {name.partition("/")[0] for name in progress.metrics}
    if metric_name and metric_name not in progress.metrics and metric_name.partition("/")[0] in phases:
        raise UserError(f"checkpointing.metric_name={metric_name} is none of {', '.join(sorted(progress.metrics))}.")
