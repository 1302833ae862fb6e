"""Runs a sweep's points side by side, as far as there is room."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path

import nemo_rl_lite
from nemo_rl_lite.driver.stop_requests import StopRequests
from nemo_rl_lite.driver.tracking.console import say
from nemo_rl_lite.launch import job
from nemo_rl_lite.launch.ray.cluster import count_devices
from nemo_rl_lite.launch.slurm import submit
from nemo_rl_lite.launch.slurm.script import log_of
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight import memory
from nemo_rl_lite.preflight.hardware import local_gpus

type Ended = Iterator[tuple[Plan, Path]]
"""Each point when it ends, with its log."""
QUEUE_POLL_SECONDS = 5
EARLY_POLLS = 30
"""So many polls come a second apart, as a job with a mistake in it ends soon."""


def as_slurm_jobs(plans: Sequence[Plan]) -> Ended:
    """Submits a job for each point that has none in the queue, and waits for them all."""
    jobs = {}
    for plan in plans:
        folder = Path(plan.settings.output_dir).absolute()
        number = submit.queued_job(folder) or submit.submit(plan)
        jobs[number] = plan, log_of(folder, number)
        say(f"Job {number}: {folder.name}")
    say("Waiting for them. They go on if you press Ctrl-C, and the same command waits again.")
    pauses = chain(repeat(1, EARLY_POLLS), repeat(QUEUE_POLL_SECONDS))
    while jobs:
        time.sleep(next(pauses))
        yield from (jobs.pop(number) for number in sorted(jobs.keys() - submit.queued_jobs()))


@dataclass(frozen=True, eq=False)
class _RunningPoint:
    """A point's process, and the slots that it holds."""

    plan: Plan
    process: subprocess.Popen[bytes]
    log: Path
    slots: list[str]


def as_processes(plans: Sequence[Plan], stop: StopRequests) -> Ended:
    """Runs the points on this machine, on the Ray cluster at RAY_ADDRESS, or one by one in our Slurm allocation."""
    free = _all_slots(plans[0])
    total = len(free)
    waiting = list(plans)
    running: list[_RunningPoint] = []
    stopping = False
    while running or waiting:
        if not stopping and stop.reason():
            stopping = True
            waiting.clear()
            for point in running:
                point.process.send_signal(signal.SIGTERM)
        while waiting:
            count = min(total, _slots_needed(waiting[0], total, len(plans)))
            if count > len(free):
                break
            running.append(_start(waiting.pop(0), free[:count]))
            del free[:count]
        time.sleep(0.2)
        for point in [point for point in running if point.process.poll() is not None]:
            running.remove(point)
            free += point.slots
            yield point.plan, point.log


def _is_local(plan: Plan) -> bool:
    return plan.settings.cluster.launcher == "ray" and not os.environ.get("RAY_ADDRESS")


def _all_slots(plan: Plan) -> list[str]:
    """Returns a name for each GPU or core that points can take. Only on this machine does the name matter."""
    if _is_local(plan):
        return list(local_gpus()) if plan.device == "cuda" else [str(core) for core in sorted(os.sched_getaffinity(0))]
    if plan.settings.cluster.launcher == "slurm":
        return ["the allocation"]
    return ["on Ray"] * max(1, count_devices(plan))


def _slots_needed(plan: Plan, total: int, points: int) -> int:
    """Returns a point's number of slots. On CPU that is its share of the cores, or of the memory if that is more."""
    if plan.device == "cuda" or not _is_local(plan):
        return plan.total_workers
    memory_share = (memory.peak_bytes(plan) + memory.scorers_bytes(plan)) / (memory.USABLE["cpu"] * plan.device_memory)
    return max(plan.total_workers, total // points, int(memory_share * total) + 1)


def _start(plan: Plan, slots: list[str]) -> _RunningPoint:
    folder = Path(plan.settings.output_dir).absolute()
    log = folder / "logs" / "driver.log"
    settings = log.with_name("settings.json")
    job.write_settings(plan, settings)
    command: list[str | Path] = [sys.executable, "-m", job.__name__, "point", settings]
    paths = [str(Path(nemo_rl_lite.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONPATH": os.pathsep.join(paths)}
    if plan.settings.cluster.launcher == "slurm":
        command = ["bash", submit.write_job(plan, submitted=False)]
    elif _is_local(plan) and plan.device == "cuda":
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(slots)
    with log.open("a") as stream:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream, env=environment)
    if _is_local(plan) and plan.device == "cpu":
        os.sched_setaffinity(process.pid, map(int, slots))
    say(f"Started {folder.name}")
    return _RunningPoint(plan, process, log, slots)
