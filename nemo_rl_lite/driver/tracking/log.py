"""Takes each step's figures to the files, the console, the trackers and the report."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.driver.tracking import lines, report
from nemo_rl_lite.driver.tracking.console import ProgressDisplay, warn
from nemo_rl_lite.driver.tracking.trackers import OPENERS, Ending, Tracker
from nemo_rl_lite.errors import RunError, Stopped, UserError

REPORT_SECONDS = 120


class RunLogger:
    def __init__(self, settings: Settings, done: int, steps: int, last: dict[str, float] | None = None) -> None:
        """`last` are the metrics of step `done`, in case a full disk kept them from the file."""
        self.folder = Path(settings.output_dir).absolute()
        for name in (lines.METRICS, lines.SAMPLES):
            lines.rewind(self.folder / name, done)
        if last and all(line["step"] != done for line in lines.read(self.folder / lines.METRICS)):
            lines.append(self.folder / lines.METRICS, [{"step": done, **last}])
        self.trackers = [
            Tracker(name, settings, self.folder, done) for name in OPENERS if settings.at(f"logger.{name}_enabled")
        ]
        self.shown = report.first_and_last(lines.read(self.folder / lines.SAMPLES))
        self.display, self._reported = ProgressDisplay(done, steps), time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            self.display.close()
            self._report()
        finally:
            for tracker in self.trackers:
                tracker.close(_ending_of(error))

    def step(self, step: int, metrics: dict[str, float], samples: Sequence[dict[str, Any]] = ()) -> None:
        if numbered := [{"step": step, **sample} for sample in samples]:
            lines.append(self.folder / lines.SAMPLES, numbered)
            self.shown = report.first_and_last([*self.shown, *numbered])
        lines.append(self.folder / lines.METRICS, [{"step": step, **metrics}])
        self.display.show(step, metrics)
        for tracker in self.trackers:
            tracker.write(step, metrics)
        if time.monotonic() - self._reported > REPORT_SECONDS:
            self._report()

    def _report(self) -> None:
        try:
            report.write(self.folder / report.NAME, {self.folder.name: self.folder}, self.shown)
        except (RunError, UserError) as error:  # it must not hide the error that ends a run
            warn(str(error))
        self._reported = time.monotonic()


def _ending_of(error: BaseException | None) -> Ending:
    if error is None:
        return "FINISHED"
    return "KILLED" if isinstance(error, Stopped | KeyboardInterrupt) else "FAILED"
