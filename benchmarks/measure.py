"""Runs a command, and measures its time and peak memory."""

import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from nemo_rl_lite.preflight.hardware import local_gpus

TRAIN = [sys.executable, str(Path(__file__).parent.parent / "train.py")]
POLL_SECONDS = 2


@dataclass(frozen=True)
class Measured:
    """A finished command's standard output, time and peak memory."""

    output: str
    seconds: float
    peak_gb: float
    """The first GPU's memory. On CPU, that of all the command's processes, with shared pages counted once."""


def measure(command: Sequence[str], environment: Mapping[str, str] | None = None, on_gpu: bool = False) -> Measured:
    """Runs the command to its end. If it fails, exits with its error output."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        peak_bytes = 0
        started = time.perf_counter()
        child = psutil.Popen(command, stdout=output, stderr=errors, env=environment)
        while child.poll() is None:
            with suppress(psutil.Error):  # a process has just ended, or the wait has timed out
                used_bytes = _gpu_bytes() if on_gpu else _host_bytes(child)
                peak_bytes = max(peak_bytes, used_bytes)
                child.wait(POLL_SECONDS)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if child.returncode:
            sys.exit(errors.read())
        return Measured(output.read(), seconds, peak_bytes / 1e9)


def _host_bytes(root: psutil.Process) -> int:
    return sum(process.memory_full_info().pss for process in [root, *root.children(recursive=True)])


def _gpu_bytes() -> int:
    import pynvml

    name = next(iter(local_gpus()))
    handle = pynvml.nvmlDeviceGetHandleByIndex(int(name)) if name.isdigit() else pynvml.nvmlDeviceGetHandleByUUID(name)
    return pynvml.nvmlDeviceGetMemoryInfo(handle).used
