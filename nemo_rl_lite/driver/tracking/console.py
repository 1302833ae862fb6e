"""A progress bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

_CONTROL_CODES = (*range(32), *range(127, 160))
_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROL_CODES if chr(code) not in "\n\t"}
terminal = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Escapes control characters, so that users' and models' text cannot steer the terminal."""
    return text.translate(_ESCAPES)


def say(text: str | Text) -> None:
    terminal.print(printable(text) if isinstance(text, str) else text)


def warn(text: str) -> None:
    with suppress(OSError):  # a terminal that has closed must not keep a run from saving
        print(printable(f"Warning: {text}"), file=sys.stderr, flush=True)


class ProgressDisplay:
    """Shows each step's reward or loss, the speed and the time that is left."""

    def __init__(self, start_step: int, total_steps: int, learns_from_rewards: bool) -> None:
        self._learns_from_rewards = learns_from_rewards
        self._start_step = start_step
        self._total_steps = total_steps
        self._started = time.monotonic()
        self._bar: Progress | None = None
        if terminal.is_terminal:
            columns = "step", MofNCompleteColumn(), BarColumn(24), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=terminal, refresh_per_second=2)
            self._task = self._bar.add_task("", total=total_steps, completed=start_step)
            self._bar.start()

    def show(self, step: int, metrics: Mapping[str, float]) -> None:
        prefix = f"step {step}/{self._total_steps}"
        if step == self._start_step:  # a validation before the first step says nothing of a step's time
            self._started = time.monotonic()
        elif self._bar:
            self._bar.update(self._task, completed=step, description=self._describe(step, metrics))
        else:
            say(f"{prefix}  {self._describe(step, metrics)}")
        if metrics.get("train/skipped_updates"):
            warn(f"In step {step} a gradient was not finite, and its update was skipped.")
        for name in ("val/loss", "val/accuracy", "val/reward"):
            if name in metrics:
                say(f"{prefix}  {name} {metrics[name]:.4f}")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _describe(self, step: int, metrics: Mapping[str, float]) -> str:
        seconds_per_step = (time.monotonic() - self._started) / (step - self._start_step)
        time_left = timedelta(seconds=round(seconds_per_step * (self._total_steps - step)))
        names = ["loss", "accuracy", "reward"]
        if "train/reward" in metrics and self._learns_from_rewards:  # GRPO's loss says nothing of progress
            names = ["reward"]
        values = "  ".join(f"{name} {metrics[f'train/{name}']:.4f}" for name in names if f"train/{name}" in metrics)
        return f"{values}  {metrics['perf/tokens_per_second']:,.0f} tokens/s  {time_left} left"
