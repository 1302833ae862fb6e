"""Runs a workload through train.py and through its peer, and prints the ratio, the memory and each phase's time.

On a GPU the peer is TRL with vLLM and Liger kernels. The first step is warm-up; a figure is the median of the rest.
"""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks import workloads
from benchmarks.measure import TRAIN, Measured, measure
from nemo_rl_lite.driver.tracking import lines

PHASES = ("sampling", "rewards", "training", "optimizer", "overhead")
KEPT_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def overrides(workload: workloads.Workload, steps: int, folder: Path, on_gpu: bool) -> list[str]:
    settings = {
        "policy.model_name": folder / "model",
        "policy.max_total_sequence_length": workload.prompt_tokens[1] + workload.new_tokens,
        "data.train.data_path": folder / "rows.jsonl",
        "data.cache_dir": folder / "cache",
        "output_dir": folder / "run",
        "cluster.device": "cuda" if on_gpu else "cpu",
        "cluster.gpus_per_node": 1,
        "checkpointing.enabled": "false",
    }
    if workload.group:
        settings |= {
            "grpo.max_num_steps": steps,
            "grpo.num_prompts_per_step": workload.prompts,
            "grpo.num_generations_per_prompt": workload.group,
            "policy.generation.max_new_tokens": workload.new_tokens,
            "env.rewards": f"['{workloads.__file__}:random_reward']",
        }
    else:
        settings |= {"algorithm": "sft", "sft.max_num_steps": steps, "policy.train_global_batch_size": workload.prompts}
    return [f"{key}={value}" for key, value in settings.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="further settings for our side")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--alone", action="store_true", help="run no peer")
    parser.add_argument("--times", type=int, default=1, help="multiply the prompts in a step; runs no peer")
    parser.add_argument(
        "--peer-python", default=sys.executable, help="of an environment with trl, vllm and liger-kernel"
    )
    options = parser.parse_intermixed_args()
    workload, on_gpu = workloads.WORKLOADS[options.workload], options.workload != "cpu"
    workload = replace(workload, prompts=workload.prompts * options.times)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        measure([sys.executable, "-m", workloads.__name__, options.workload, str(folder / "model")])
        workloads.save_rows(workload, options.steps, folder / "rows.jsonl")
        times = run_ours(
            options.workload, [*overrides(workload, options.steps, folder, on_gpu), *options.overrides], folder
        )
        if options.alone or options.times > 1:
            return
        for name, peer, phase, environment in peers_of(options.workload):
            command = [options.peer_python, "-m", "benchmarks.peers", peer, options.workload, scratch]
            theirs = measure(command, os.environ | environment, on_gpu)
            seconds = _median_seconds(theirs)
            print(f"{name:16}{seconds:7.2f} s {theirs.peak_gb:6.1f} GB  ratio {seconds / times[phase]:.2f}", flush=True)


def run_ours(name: str, settings: list[str], folder: Path) -> dict[str, float]:
    """Prints and returns the seconds of each phase."""
    if not workloads.WORKLOADS[name].trains:
        ours = measure([sys.executable, "-m", "benchmarks.sampling", name, str(folder), *settings], None, True)
        times = dict.fromkeys(("step", "sampling"), _median_seconds(ours))
    else:
        ours = measure([*TRAIN, *settings], None, name != "cpu")
        steps = list(lines.read(folder / "run/metrics.jsonl"))[1:]
        times = {phase: median(step.get(f"time/{phase}", 0) for step in steps) for phase in ("step", *PHASES)}
    phases = ", ".join(f"{phase} {times[phase]:.2f}" for phase in PHASES if phase in times)
    print(f"{'nemo_rl_lite':16}{times['step']:7.2f} s {ours.peak_gb:6.1f} GB  ({phases})", flush=True)
    return times


def peers_of(name: str) -> list[tuple[str, str, str, dict[str, str]]]:
    """For each: its title, its name in `peers.py`, the phase of ours that it is held against, and its environment."""
    workload, no_gpu = workloads.WORKLOADS[name], {"CUDA_VISIBLE_DEVICES": ""}
    if name == "cpu":
        return [("TRL", "trl", "step", no_gpu), ("TRL, heap kept", "trl", "step", no_gpu | KEPT_HEAP)]
    peers: list[tuple[str, str, str, dict[str, str]]] = [("TRL", "trl", "step", {})] if workload.trains else []
    return [*peers, ("vLLM, sampling", "vllm", "sampling", {})] if workload.group else peers


def _median_seconds(measured: Measured) -> float:
    """From the last line of JSON. vLLM logs after it."""
    line = next(line for line in reversed(measured.output.splitlines()) if line.startswith('{"seconds"'))
    return median(json.loads(line)["seconds"][1:])


if __name__ == "__main__":
    main()
