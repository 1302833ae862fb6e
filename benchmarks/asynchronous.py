"""Asynchronous RL on two CPU workers: its speed with slow environments, and what a lag does to the quickstart."""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from benchmarks import agent_tasks, workloads
from benchmarks.agents import save_rows, train
from benchmarks.learning import SEEDS
from benchmarks.measure import TRAIN, measure
from nemo_rl_lite.driver.tracking import lines

PROMPTS = 4
GROUP_SIZE = 4
STEPS = 16
QUICKSTART_LAGS = (0, 1, 4)


def with_lag(steps: int, in_flight: bool = False) -> dict[str, Any]:
    """Returns the settings of one trainer and one sampler."""
    return {
        "policy.generation.colocated.enabled": False,
        "policy.generation.colocated.resources.gpus_per_node": 1,
        "grpo.async_grpo.enabled": True,
        "grpo.async_grpo.max_trajectory_age_steps": steps,
        "grpo.async_grpo.in_flight_weight_updates": in_flight,
    }


def long_tail(folder: Path) -> None:
    """All steps count, the first ones too, in which nothing has been sampled ahead."""
    workloads.save_model(workloads.WORKLOADS["cpu"], folder / "model")
    settings = {
        "cluster.gpus_per_node": 2,
        "policy.model_name": folder / "model",
        "policy.max_total_sequence_length": 256,
        "policy.generation.max_new_tokens": 4,
        "data.train.data_path": save_rows(folder / "rows.jsonl", [{"prompt": "Go."}] * PROMPTS * STEPS),
        "env.environment": f"{agent_tasks.__file__}:{agent_tasks.LongTail.__name__}",
        "grpo.num_prompts_per_step": PROMPTS,
        "grpo.num_generations_per_prompt": GROUP_SIZE,
        "grpo.max_rollout_turns": 3,
    }
    modes = {
        "colocated, synchronous": {},
        "fixed lag of 1": with_lag(1),
        "in flight, age 1": with_lag(1, in_flight=True),
        "in flight, age 4": with_lag(4, in_flight=True),
    }
    print("mode                    steps an hour  speed-up  mean age")
    synchronous = None
    for number, (mode, more) in enumerate(modes.items()):
        _, logged = train(folder / str(number), settings | more)
        assert [line["train/turns"] for line in logged] == [3] * STEPS, "An episode was cut short."
        rate = 3600 / fmean(line["time/step"] for line in logged)
        synchronous = synchronous or rate
        age = fmean(line.get("train/trajectory_age_mean", 0) for line in logged)
        print(f"{mode:24}{rate:13.0f}{rate / synchronous:9.2f}x{age:10.1f}", flush=True)


def quickstart(folder: Path) -> None:
    """A run that has finished in `folder` is not made again."""
    for lag in QUICKSTART_LAGS:
        rewards = []
        for seed in SEEDS:
            output_dir = folder / f"lag_{lag}_seed_{seed}"
            settings = {"seed": seed, "output_dir": output_dir, "checkpointing.enabled": False}
            settings |= with_lag(lag) if lag else {}
            measure([*TRAIN, "+recipe=quickstart", *(f"{key}={value}" for key, value in settings.items())])
            rewards.append(list(lines.read(output_dir / lines.METRICS))[-1]["val/reward"])
        by_seed = ", ".join(f"{reward:.3f}" for reward in rewards)
        print(f"lag {lag}: val/reward {by_seed}; mean {fmean(rewards):.3f}, deviation {stdev(rewards):.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["long-tail", "quickstart"])
    parser.add_argument("--folder", type=Path, default=Path("outputs/lags"), help="where `quickstart` keeps its runs")
    arguments = parser.parse_args()
    if arguments.benchmark == "quickstart":
        quickstart(arguments.folder)
        return
    with tempfile.TemporaryDirectory() as scratch:
        long_tail(Path(scratch))


if __name__ == "__main__":
    main()
