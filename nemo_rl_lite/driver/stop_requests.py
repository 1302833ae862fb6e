"""Requests to save and exit: a signal, a wall-clock budget, or a file that a launcher creates."""

import atexit
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
STOP_FILE = "STOP"
JOB_START = "NEMO_RL_LITE_JOB_START"
"""Set by a Slurm job's script, in seconds since 1970."""
ECHO_SECONDS = 0.1
"""`timeout` signals its command and then the command's group. A Ctrl-C that soon after another is the same one."""
LINGER_SECONDS = 5
"""For so long after a stop, more of the same signal does not cut the program's last message short."""


class StopRequests:
    """Within its `with` block, signals do not end the process. The loop asks for a `reason` between steps."""

    def __init__(self, output_dir: Path, budget_seconds: float | None, spent_seconds: float = 0.0) -> None:
        self.file = output_dir / STOP_FILE
        self.deadline = budget_seconds and time.monotonic() + budget_seconds - spent_seconds
        self.received: signal.Signals | None = None
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            numbers = [number for number in SIGNALS if not (number == signal.SIGHUP and under_nohup)]
            self._previous = {number: signal.signal(number, self._receive) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            if number == self.received and number != signal.SIGINT:
                _linger(number, handler)
            else:
                signal.signal(number, handler)

    def reason(self, step_seconds: float = 0.0) -> str | None:
        """Why no further step should start, if none should. `step_seconds` must cover it and a save after it."""
        if self.received:
            return f"on {self.received.name}"
        if self.file.exists():
            self.file.unlink()
            return f"as {self.file} asked"
        if self.deadline and time.monotonic() + step_seconds > self.deadline:
            return "as checkpointing.checkpoint_must_save_by allows no more"
        return None

    def _receive(self, number: int, _: object) -> None:
        if self.received == number == signal.SIGINT:
            if time.monotonic() - self._received_at > ECHO_SECONDS:
                raise KeyboardInterrupt
            return
        self.received = signal.Signals(number)
        self._received_at = time.monotonic()
        if number == signal.SIGINT:
            with suppress(OSError):  # the same Ctrl-C may have ended the `tee` that reads this
                os.write(2, b"\nStopping after this step. Press Ctrl-C again to stop at once.\n")


@contextmanager
def as_interrupt() -> Iterator[None]:
    """For work that has nothing to save: the first SIGTERM or SIGHUP acts as Ctrl-C does, so that it cleans up."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [one for one in (signal.SIGTERM, signal.SIGHUP) if is_main and signal.getsignal(one) == signal.SIG_DFL]
    received = []

    def receive(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:
            raise KeyboardInterrupt

    for number in numbers:
        signal.signal(number, receive)
    try:
        yield
    finally:
        for number in numbers:
            if received:
                _linger(number, signal.SIG_DFL)
            else:
                signal.signal(number, signal.SIG_DFL)


def _linger(number: int, previous: Any) -> None:
    """Ignores the signal for `LINGER_SECONDS`, and then gives it back to its previous handler."""
    until = time.monotonic() + LINGER_SECONDS

    def receive(*_: object) -> None:
        if time.monotonic() > until:
            signal.signal(number, previous)
            signal.raise_signal(number)

    signal.signal(number, receive)
    atexit.register(signal.signal, number, signal.SIG_IGN)  # Python drops its handlers before it has ended
