"""Kills the driver or a worker, or sends SIGTERMs, at random moments, and holds the result against an unbroken run's.

Also reports how the unbroken run's memory grew. It trains a tiny random model, and needs a checkout for that.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.jobs import GRPO, MEGATRON, Job, assert_same_run
from tests.launch.running import Running
from tests.tiny import save_rows, save_tiny_model

MOST_GROWTH = 1.02


def unbroken_run(job: Job, command: list[str], steps: int) -> None:
    with Running(job, command) as running:
        sizes = []
        for step in (steps - 520, steps - 20):
            running.reach(step, seconds=3600, pause=1)
            usage = [process.memory_info() for process in (running.driver, running.worker(0))]
            sizes.append([(one.rss - one.shared) / 2**20 for one in usage])  # the kernel may drop mapped files' pages
        running.end()
    for name, before, after in zip(("driver", "worker"), *sizes, strict=True):
        print(f"The {name} went from {before:.1f} to {after:.1f} MiB in 500 steps.", flush=True)
        assert after < MOST_GROWTH * before


def kill_once(job: Job, command: list[str], workers: int, chooser: random.Random) -> str:
    with Running(job, command) as running:
        if chooser.random() < 0.3:
            time.sleep(chooser.uniform(0, 10))
            victim, moment = running.driver, "starting"
        else:
            running.reach(len(job.lines()) + chooser.randint(1, 5))
            victim = chooser.choice([running.driver, running.worker(chooser.randrange(workers))])
            time.sleep(chooser.uniform(0, 0.3))
            moment = "saving" if any(job.folder.glob("checkpoints/.*")) else "training"
        running.processes()
        victim.kill()
        running.end(status=-9 if victim is running.driver else 1)
    return f"{'driver' if victim is running.driver else 'worker'} while {moment}"


def terminate_once(job: Job, command: list[str], chooser: random.Random) -> str:
    """Over and over, to the whole group. Every step that was logged must be saved."""
    with Running(job, command, process_group=0) as running:
        running.reach(len(job.lines()) + chooser.randint(3, 7))
        time.sleep(chooser.uniform(0, 0.3))
        while running.driver.poll() is None:
            os.killpg(running.driver.pid, signal.SIGTERM)
            time.sleep(chooser.choice([0.002, 0.05, 0.5]))
        [line] = running.end(status=1)[1].splitlines()
    assert line.startswith(f"Stopped after step {len(job.lines())} "), line
    assert job.checkpoints() == [f"step_{len(job.lines())}"]
    return "group with SIGTERMs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chooser, steps = random.Random(options.seed), max(600, 12 * options.kills)
    settings = GRPO | {"grpo.max_num_steps": steps, "kl": 0.1, "lr": 1e-4, "workers": options.workers}
    settings |= {f"{MEGATRON}.scheduler.lr_decay_style": "cosine", "checkpointing.keep_top_k": 1}
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        folder = Path(scratch)
        job = Job(save_tiny_model("qwen2", folder / "model"), save_rows(folder / "rows.jsonl", 10), folder / "killed")
        os.environ.update(TMPDIR=str(folder / "t"), XDG_CACHE_HOME=str(folder / "cache"))
        (folder / "t").mkdir()
        unbroken_run(unbroken := job.named("unbroken"), unbroken.command(settings), steps)
        if not options.kills:
            return
        kills: Counter[str] = Counter()
        for count in range(1, options.kills + 1):
            command = job.command(settings, {"checkpointing.save_period": 2})
            if chooser.random() < 0.3:
                kill = terminate_once(job, command, chooser)
            else:
                kill = kill_once(job, command, options.workers, chooser)
            kills[kill] += 1
            print(f"{count}: the {kill}, after step {len(job.lines())}", flush=True)
        with Running(job, job.command(settings)) as running:
            running.end(seconds=3600)
        assert_same_run(job, unbroken, tolerance=0)
        assert not (left := [*(folder / "t").glob("nrl*"), *folder.rglob("*.draft*")]), left
    print(f"Equal to the bit after {steps} steps, with nothing left behind. Killed: {dict(kills)}")


if __name__ == "__main__":
    main()
