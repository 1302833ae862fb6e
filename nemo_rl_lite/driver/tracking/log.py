"""Takes each step's metrics to the files, the console, the trackers and the report."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.driver.tracking import lines, report
from nemo_rl_lite.driver.tracking.console import ProgressDisplay, warn
from nemo_rl_lite.driver.tracking.trackers import OPENERS, RunStatus, Tracker
from nemo_rl_lite.errors import RunError, Stopped, UserError

REPORT_SECONDS = 120


class RunLogger:
    """Logs one run's steps. Use it as a context manager, which writes the report and closes the trackers."""

    def __init__(
        self, settings: Settings, start_step: int, total_steps: int, start_metrics: dict[str, float] | None = None
    ) -> None:
        """Goes on after `start_step`. `start_metrics` are that step's, in case a full disk kept them from the file."""
        self.folder = Path(settings.output_dir).absolute()
        self._metrics_file = self.folder / lines.METRICS
        self._samples_file = self.folder / lines.SAMPLES
        lines.rewind(self._metrics_file, start_step)
        lines.rewind(self._samples_file, start_step)
        if start_metrics and all(line["step"] != start_step for line in lines.read(self._metrics_file)):
            lines.append(self._metrics_file, [{"step": start_step, **start_metrics}])
        enabled = [name for name in OPENERS if settings.at(f"logger.{name}_enabled")]
        self._trackers = [Tracker(name, settings, self.folder, start_step) for name in enabled]
        self._report_samples = report.first_and_last(lines.read(self._samples_file))
        self._display = ProgressDisplay(start_step, total_steps, settings.algorithm_class.learns_from_rewards)
        self._reported_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            self._display.close()
            self._write_report()
        finally:
            for tracker in self._trackers:
                tracker.close(_status_after(error))

    def step(self, step: int, metrics: dict[str, float], samples: Sequence[dict[str, Any]] = ()) -> None:
        if samples:
            numbered = [{"step": step, **sample} for sample in samples]
            lines.append(self._samples_file, numbered)
            self._report_samples = report.first_and_last([*self._report_samples, *numbered])
        lines.append(self._metrics_file, [{"step": step, **metrics}])
        self._display.show(step, metrics)
        for tracker in self._trackers:
            tracker.write(step, metrics)
        if time.monotonic() - self._reported_at > REPORT_SECONDS:
            self._write_report()

    def _write_report(self) -> None:
        try:
            report.write(self.folder / report.NAME, {self.folder.name: self.folder}, self._report_samples)
        except (RunError, UserError) as error:  # it must not hide the error that ends a run
            warn(str(error))
        self._reported_at = time.monotonic()


def _status_after(error: BaseException | None) -> RunStatus:
    if error is None:
        return "FINISHED"
    return "KILLED" if isinstance(error, Stopped | KeyboardInterrupt) else "FAILED"
