"""Plots the quickstart's reward against training time, for us and for TRL, with the same settings on three seeds.

Each run's result is kept in FOLDER, so an interrupted benchmark continues where it stopped.
"""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.measure import TRAIN, measure
from nemo_rl_lite.driver.tracking import lines

SEEDS = (0, 1, 2)
WINDOW = 3
"""Rewards are averaged over this many steps, because one step has few prompts and is noisy."""

type RunResult = dict[str, list[float]]
"""The `seconds` and the `rewards` of each step."""


@dataclass(frozen=True)
class Curves:
    """The learning curves of one library. Both arrays are [seeds, steps]."""

    elapsed_seconds: np.ndarray
    rewards: np.ndarray


def run_ours(seed: int, folder: Path) -> RunResult:
    output_dir = folder / f"run_{seed}"
    measured = measure([*TRAIN, "+recipe=quickstart", f"seed={seed}", f"output_dir={output_dir}"])
    start, *steps = lines.read(output_dir / "metrics.jsonl")
    before = start["val/reward"]
    after = steps[-1]["val/reward"]
    print(f"seed {seed}: val/reward {before:.3f} to {after:.3f}, {measured.seconds:.0f} s in all")
    return {"seconds": [step["time/step"] for step in steps], "rewards": [step["train/reward"] for step in steps]}


def run_trl(seed: int, folder: Path) -> RunResult:
    measured = measure([sys.executable, "-m", "benchmarks.peers", "quickstart", str(seed), str(folder)])
    return json.loads(measured.output.splitlines()[-1])


def collect_curves(side: str, run: Callable[[int, Path], RunResult], folder: Path) -> Curves:
    """Runs the seeds that have no result in the folder yet."""
    results = []
    for seed in SEEDS:
        file = folder / f"{side}_{seed}.json"
        if not file.exists():
            file.write_text(json.dumps(run(seed, folder)))
        results.append(json.loads(file.read_text()))
    elapsed_seconds = np.cumsum([result["seconds"] for result in results], axis=1)
    windows = sliding_window_view([result["rewards"] for result in results], WINDOW, axis=1)
    return Curves(elapsed_seconds[:, WINDOW - 1 :], windows.mean(axis=2))


def print_summary(name: str, curves: Curves, goal: float) -> None:
    mean_seconds = curves.elapsed_seconds.mean(axis=0)
    at_goal = mean_seconds[curves.rewards.mean(axis=0) >= goal]
    when = f"after {at_goal[0]:.0f} s" if len(at_goal) else "never"
    print(f"{name}: final rewards {curves.rewards[:, -1].round(3)} in {mean_seconds[-1]:.0f} s; at {goal:.3f} {when}")


def plot(sides: dict[str, Curves], file: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    for name, curves in sides.items():
        label = f"{name}, mean of {len(SEEDS)} seeds"
        [line] = axes.plot(curves.elapsed_seconds.mean(axis=0), curves.rewards.mean(axis=0), linewidth=2.5, label=label)
        axes.plot(curves.elapsed_seconds.T, curves.rewards.T, color=line.get_color(), alpha=0.25, linewidth=1)
    axes.set(xlabel="Seconds of training", ylabel=f"Reward, mean of {WINDOW} steps", xlim=0)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    sides = {
        "nemo_rl_lite": collect_curves("ours", run_ours, folder),
        "TRL": collect_curves("trl", run_trl, folder),
    }
    goal = sides["TRL"].rewards[:, -1].mean()
    for name, curves in sides.items():
        print_summary(name, curves, goal)
    plot(sides, folder / "learning.png")


if __name__ == "__main__":
    main()
