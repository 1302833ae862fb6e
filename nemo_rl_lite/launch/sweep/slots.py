"""Runs a sweep's points side by side, as far as there is room."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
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


def as_slurm_jobs(plans: Sequence[Plan]) -> Ended:
    jobs = {}
    for plan in plans:
        folder = Path(plan.settings.output_dir).absolute()
        number = submit.queued_job(folder) or submit.submit(plan)
        jobs[number] = plan, log_of(folder, number)
        say(f"Job {number}: {folder.name}")
    say("Waiting for them. They go on if you press Ctrl-C, and the same command waits again.")
    while jobs:
        time.sleep(QUEUE_POLL_SECONDS)
        yield from (jobs.pop(number) for number in sorted(jobs.keys() - submit.queued_jobs()))


def as_processes(plans: Sequence[Plan], stop: StopRequests) -> Ended:
    """On this machine, on the Ray cluster at RAY_ADDRESS, or one by one in the Slurm allocation around us."""
    free, waiting = _slots(plans[0]), list(plans)
    total, stopping = len(free), False
    running: dict[subprocess.Popen[bytes], tuple[Plan, Path, list[str]]] = {}
    while running or waiting:
        if not stopping and (stopping := bool(stop.reason())):
            waiting.clear()
            for process in running:
                process.send_signal(signal.SIGTERM)
        while waiting and len(free) >= (count := min(total, _needs(waiting[0], total, len(plans)))):
            plan, taken, free = waiting.pop(0), free[:count], free[count:]
            log = Path(plan.settings.output_dir, "logs", "driver.log").absolute()
            running[_start(plan, taken, log)] = plan, log, taken
            say(f"Started {log.parent.parent.name}")
        time.sleep(0.2)
        for process in [process for process in running if process.poll() is not None]:
            plan, log, taken = running.pop(process)
            free += taken
            yield plan, log


def _is_local(plan: Plan) -> bool:
    return plan.settings.cluster.launcher == "ray" and not os.environ.get("RAY_ADDRESS")


def _slots(plan: Plan) -> list[str]:
    if _is_local(plan):
        return list(local_gpus()) if plan.device == "cuda" else [str(core) for core in sorted(os.sched_getaffinity(0))]
    if plan.settings.cluster.launcher == "slurm":
        return ["the allocation"]
    return ["on Ray"] * max(1, count_devices(plan))


def _needs(plan: Plan, total: int, points: int) -> int:
    """On CPU a point gets its share of the cores, and no smaller a share of them than it takes of the memory."""
    if plan.device == "cuda" or not _is_local(plan):
        return plan.layout.world_size
    of_memory = memory.peak_bytes(plan) / (memory.USABLE["cpu"] * plan.device_memory)
    return max(plan.layout.world_size, total // points, int(of_memory * total) + 1)


def _start(plan: Plan, slots: list[str], log: Path) -> subprocess.Popen[bytes]:
    job.write_settings(plan, settings := log.with_name("settings.json"))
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
    return process
