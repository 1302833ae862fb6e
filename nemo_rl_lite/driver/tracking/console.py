"""A progress bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

_CONTROL = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}
terminal = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Users' and models' text must not steer the terminal."""
    return text.translate(_CONTROL)


def say(text: str | Text) -> None:
    terminal.print(printable(text) if isinstance(text, str) else text)


def warn(text: str) -> None:
    with suppress(OSError):  # a terminal that has closed must not keep a run from saving
        print(printable(f"Warning: {text}"), file=sys.stderr, flush=True)


class ProgressDisplay:
    def __init__(self, done: int, steps: int) -> None:
        self.first, self.steps, self.started = done, steps, time.monotonic()
        columns = "step", MofNCompleteColumn(), BarColumn(24), TextColumn("{task.description}", markup=False)
        self.bar = Progress(*columns, console=terminal, refresh_per_second=2) if terminal.is_terminal else None
        if self.bar:
            self.task = self.bar.add_task("", total=steps, completed=done)
            self.bar.start()

    def show(self, step: int, metrics: Mapping[str, float]) -> None:
        if step == self.first:
            self.started = time.monotonic()
        else:
            left = (time.monotonic() - self.started) / (step - self.first) * (self.steps - step)
            name = "reward" if "train/reward" in metrics else "loss"
            speed = f"{metrics['perf/tokens_per_second']:,.0f} tokens/s"
            line = f"{name} {metrics[f'train/{name}']:.4f}  {speed}  {timedelta(seconds=round(left))} left"
            if self.bar:
                self.bar.update(self.task, completed=step, description=line)
            else:
                say(f"step {step}/{self.steps}  {line}")
        if metrics.get("train/skipped_updates"):
            warn(f"In step {step} a gradient was not finite, and its update was skipped.")
        for name in ("val/loss", "val/reward"):
            if name in metrics:
                say(f"step {step}/{self.steps}  {name} {metrics[name]:.4f}")

    def close(self) -> None:
        if self.bar:
            self.bar.stop()
