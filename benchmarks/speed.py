"""Runs a workload with train.py and with TRL, and prints the time of each phase, the memory and the ratio of times.

On a GPU, TRL uses vLLM and Liger kernels, and sampling is also compared with vLLM alone. The first step is a warm-up,
and each time is the median of the other steps.
"""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

from benchmarks import workloads
from benchmarks.measure import TRAIN, Measured, measure
from benchmarks.workloads import WORKLOADS, Workload
from nemo_rl_lite.driver.tracking import lines

PHASES = ("sampling", "rewards", "logprobs", "training", "optimizer", "overhead")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
"""What our workers set for themselves, so that freed memory stays in the heap."""


@dataclass(frozen=True)
class Peer:
    """A peer is another library that runs the same workload."""

    title: str
    name: str
    """Its name in `benchmarks.peers`."""
    phase: str
    """The phase of our step that its time is compared with."""
    environment: dict[str, str] = field(default_factory=dict)


def peers_of(name: str) -> list[Peer]:
    if not WORKLOADS[name].on_gpu:
        return [Peer("TRL", "trl", "step", NO_GPU), Peer("TRL, tuned malloc", "trl", "step", NO_GPU | TUNED_MALLOC)]
    peers = []
    if WORKLOADS[name].trains:
        peers.append(Peer("TRL", "trl", "step"))
    if WORKLOADS[name].group_size:
        peers.append(Peer("vLLM, sampling", "vllm", "sampling"))
    return peers


def overrides_for(workload: Workload, steps: int, folder: Path, on_gpu: bool) -> list[str]:
    settings = {
        "policy.model_name": folder / "model",
        "policy.max_total_sequence_length": workload.max_length,
        "data.train.data_path": folder / "rows.jsonl",
        "data.cache_dir": folder / "cache",
        "output_dir": folder / "run",
        "cluster.device": "cuda" if on_gpu else "cpu",
        "cluster.gpus_per_node": 1,
        "checkpointing.enabled": "false",
    }
    if not workload.group_size:
        algorithm = "sft" if workload.is_sft else "dpo"
        settings |= {
            "algorithm": algorithm,
            f"{algorithm}.max_num_steps": steps,
            "policy.train_global_batch_size": workload.prompts,
        }
    else:
        settings |= {
            "grpo.max_num_steps": steps,
            "grpo.num_prompts_per_step": workload.prompts,
            "grpo.num_generations_per_prompt": workload.group_size,
            "policy.generation.max_new_tokens": workload.max_new_tokens,
            "env.rewards": f"['{workloads.__file__}:random_reward']",
        }
    return [f"{key}={value}" for key, value in settings.items()]


def run_ours(name: str, overrides: list[str], folder: Path, on_gpu: bool) -> dict[str, float]:
    """Prints and returns the seconds of a step and of each of its phases."""
    if WORKLOADS[name].trains:
        measured = measure([*TRAIN, *overrides], on_gpu=on_gpu)
        steps = list(lines.read(folder / "run/metrics.jsonl"))[1:]
        seconds = {}
        for phase in ("step", *PHASES):
            seconds[phase] = median(step.get(f"time/{phase}", 0) for step in steps)
    else:
        measured = measure([sys.executable, "-m", "benchmarks.sampling", name, str(folder), *overrides], on_gpu=on_gpu)
        seconds = dict.fromkeys(("step", "sampling"), median_seconds(measured))
    phases = ", ".join(f"{phase} {seconds[phase]:.2f}" for phase in PHASES if phase in seconds)
    print_result("nemo_rl_lite", seconds["step"], measured.peak_gb, f"({phases})")
    return seconds


def median_seconds(measured: Measured) -> float:
    """Reads the step times from the last line of JSON. vLLM may log more lines after it."""
    line = next(line for line in reversed(measured.output.splitlines()) if line.startswith('{"seconds"'))
    return median(json.loads(line)["seconds"][1:])


def print_result(title: str, seconds: float, peak_gb: float, note: str) -> None:
    print(f"{title:18}{seconds:7.2f} s {peak_gb:6.1f} GB  {note}", flush=True)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="further settings for our side")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--alone", action="store_true", help="run only our side")
    parser.add_argument("--times", type=int, default=1, help="multiply the prompts in a step, and run only our side")
    parser.add_argument(
        "--peer-python", default=sys.executable, help="the Python of an environment with trl, vllm and liger-kernel"
    )
    return parser.parse_intermixed_args()


def main() -> None:
    args = parse_args()
    name = args.workload
    on_gpu = WORKLOADS[name].on_gpu
    workload = replace(WORKLOADS[name], prompts=WORKLOADS[name].prompts * args.times)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        measure([sys.executable, "-m", "benchmarks.workloads", name, str(folder / "model")])
        workloads.save_rows(workload, args.steps, folder / "rows.jsonl")
        overrides = [*overrides_for(workload, args.steps, folder, on_gpu), *args.overrides]
        our_seconds = run_ours(name, overrides, folder, on_gpu)
        if args.alone or args.times > 1:
            return
        for peer in peers_of(name):
            command = [args.peer_python, "-m", "benchmarks.peers", peer.name, name, scratch]
            measured = measure(command, os.environ | peer.environment, on_gpu)
            seconds = median_seconds(measured)
            print_result(peer.title, seconds, measured.peak_gb, f"ratio {seconds / our_seconds[peer.phase]:.2f}")


if __name__ == "__main__":
    main()
