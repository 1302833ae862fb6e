"""A command that is under way, and the processes that it has started."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.jobs import GRPO, REWARDS

HELD = GRPO | {"env.rewards": [f"{REWARDS}:held"], "grpo.max_num_steps": 5, "env.timeout_seconds": 300}
AWKWARD = "lr=3e-5,a b$(touch ran)"
"""A folder's name that Hydra or a shell would misread."""


def wait_until(condition, seconds=150, pause=0.05):
    deadline = time.monotonic() + seconds
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(pause)


def with_fault(fault, job, *settings, **short):
    """Returns the job's command, with one of the faults in `faulty.py`."""
    return [sys.executable, str(Path(__file__).with_name("faulty.py")), fault, *job.arguments(*settings, **short)]


class Running:
    """A job's command in a process. On exit, that and all that it was seen to start are killed."""

    def __init__(self, job, command, **options):
        self.job = job
        self.seen = set()
        self.driver = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in {self.driver, *self.processes()}:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def processes(self):
        with suppress(psutil.NoSuchProcess):
            self.seen.update(self.driver.children(recursive=True))
        return [process for process in self.seen if _is_alive(process)]

    def has_process(self, name):
        """Returns whether it has started a process with this in its command line."""
        assert self.driver.poll() is None, self.driver.communicate()
        with suppress(psutil.Error):
            return any(name in " ".join(process.cmdline()) for process in self.processes())
        return False

    def reach(self, step, **patience):
        wait_until(lambda: len(self.job.lines()) >= step or self.driver.poll() is not None, **patience)
        assert self.processes(), self.driver.communicate()

    def worker(self, rank):
        return writer_of(self.job.folder / "logs" / f"worker_{rank}.log", self.processes())

    def end(self, status=0, seconds=150):
        """Returns its stdout and stderr, once it and all that it started have gone."""
        output, errors = self.driver.communicate(timeout=seconds)
        assert self.driver.returncode == status, output + errors
        wait_until(lambda: not self.processes(), 15)
        return output, errors


def writer_of(log, processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if any(file.path == str(log) for file in process.open_files()):
                return process
    raise AssertionError(f"No process has {log} open.")


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
