"""Interrupts a run at random moments, and checks that it ends with the same result as an uninterrupted run.

It kills the driver, kills a worker, or sends SIGTERM to all processes. It also reports how the memory of the
uninterrupted run grew. It trains a tiny random model from `tests/`, so it needs a clone.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.jobs import GRPO, MEGATRON, Job, assert_same_run
from tests.launch.running import Running
from tests.tiny import save_rows, save_tiny_model

MAX_MEMORY_GROWTH = 1.02
MEASURED_STEPS = 500
TIMEOUT_SECONDS = 3600


def private_mib(process: psutil.Process) -> float:
    """Leaves out mapped files, because the kernel may drop their pages at any time."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 2**20


def memory_at_step(running: Running, step: int) -> dict[str, float]:
    running.reach(step, seconds=TIMEOUT_SECONDS, pause=1)
    return {"driver": private_mib(running.driver), "worker": private_mib(running.worker(0))}


def run_uninterrupted(job: Job, command: list[str], steps: int) -> None:
    """Runs the job to its end, and checks that its memory does not grow."""
    last_measured_step = steps - 20
    with Running(job, command) as running:
        before = memory_at_step(running, last_measured_step - MEASURED_STEPS)
        after = memory_at_step(running, last_measured_step)
        running.end()
    for name in before:
        growth = f"from {before[name]:.1f} to {after[name]:.1f} MiB"
        print(f"The {name} went {growth} in {MEASURED_STEPS} steps.", flush=True)
        assert after[name] < MAX_MEMORY_GROWTH * before[name]


def kill_once(job: Job, command: list[str], workers: int, rng: random.Random) -> str:
    """Starts the job and kills one of its processes. Returns which one, and what it was doing."""
    with Running(job, command) as running:
        if rng.random() < 0.3:
            time.sleep(rng.uniform(0, 10))
            victim = running.driver
            moment = "starting"
        else:
            running.reach(len(job.lines()) + rng.randint(1, 5))
            victim = rng.choice([running.driver, running.worker(rng.randrange(workers))])
            time.sleep(rng.uniform(0, 0.3))
            moment = "saving" if any(job.folder.glob("checkpoints/.*")) else "training"
        running.processes()  # records the children, so that `end` can check that none is left
        victim.kill()
        if victim is running.driver:
            running.end(status=-signal.SIGKILL)
            return f"driver while {moment}"
        running.end(status=1)
        return f"worker while {moment}"


def terminate_once(job: Job, command: list[str], rng: random.Random) -> str:
    """Starts the job and sends SIGTERM to its process group until it ends. Every logged step must be saved."""
    with Running(job, command, process_group=0) as running:
        running.reach(len(job.lines()) + rng.randint(3, 7))
        time.sleep(rng.uniform(0, 0.3))
        while running.driver.poll() is None:
            os.killpg(running.driver.pid, signal.SIGTERM)
            time.sleep(rng.choice([0.002, 0.05, 0.5]))
        _, errors = running.end(status=1)
    [message] = errors.splitlines()
    logged_steps = len(job.lines())
    assert message.startswith(f"Stopped after step {logged_steps} "), message
    assert job.checkpoints() == [f"step_{logged_steps}"]
    return "group with SIGTERMs"


def interrupt_repeatedly(job: Job, command: list[str], times: int, workers: int, seed: int) -> Counter[str]:
    """Returns how often each kind of interruption happened."""
    rng = random.Random(seed)
    kinds: Counter[str] = Counter()
    for count in range(1, times + 1):
        uses_sigterm = rng.random() < 0.3
        kind = terminate_once(job, command, rng) if uses_sigterm else kill_once(job, command, workers, rng)
        kinds[kind] += 1
        print(f"{count}: the {kind}, after step {len(job.lines())}", flush=True)
    return kinds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    steps = max(600, 12 * args.kills)
    settings = GRPO | {
        "grpo.max_num_steps": steps,
        "kl": 0.1,
        "lr": 1e-4,
        "workers": args.workers,
        f"{MEGATRON}.scheduler.lr_decay_style": "cosine",
        "checkpointing.keep_top_k": 1,
    }
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        folder = Path(scratch)
        model = save_tiny_model("qwen2", folder / "model")
        job = Job(model, save_rows(folder / "rows.jsonl", 10), folder / "killed")
        tmp_dir = folder / "t"  # short, because the paths of Ray's sockets are limited in length
        tmp_dir.mkdir()
        os.environ.update(TMPDIR=str(tmp_dir), XDG_CACHE_HOME=str(folder / "cache"))

        uninterrupted = job.named("uninterrupted")
        run_uninterrupted(uninterrupted, uninterrupted.command(settings), steps)
        if not args.kills:
            return

        command = job.command(settings, {"checkpointing.save_period": 2})
        kinds = interrupt_repeatedly(job, command, args.kills, args.workers, args.seed)
        with Running(job, job.command(settings)) as running:
            running.end(seconds=TIMEOUT_SECONDS)
        assert_same_run(job, uninterrupted, tolerance=0)
        leftovers = [*tmp_dir.glob("nrl*"), *folder.rglob("*.draft*")]
        assert not leftovers, leftovers
    print(f"Equal to the bit after {steps} steps, with nothing left behind. Killed: {dict(kinds)}")


if __name__ == "__main__":
    main()
