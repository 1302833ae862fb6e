"""The quickstart's reward against training time, ours and TRL's, with the same settings on three seeds.

Results are kept in FOLDER, so a broken-off benchmark goes on where it was.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.measure import TRAIN, measure
from nemo_rl_lite.driver.tracking import lines

SEEDS = (0, 1, 2)
WINDOW = 3
"""A reward counts as the mean of this many steps, since a step's few prompts make it noisy."""


def ours(seed: int, folder: Path) -> dict[str, list[float]]:
    took = measure([*TRAIN, "+recipe=quickstart", f"seed={seed}", f"output_dir={folder / f'run_{seed}'}"]).seconds
    start, *steps = lines.read(folder / f"run_{seed}/metrics.jsonl")
    print(f"seed {seed}: val/reward {start['val/reward']:.3f} to {steps[-1]['val/reward']:.3f}, {took:.0f} s in all")
    return {"seconds": [step["time/step"] for step in steps], "rewards": [step["train/reward"] for step in steps]}


def trl(seed: int, folder: Path) -> dict[str, list[float]]:
    output = measure([sys.executable, "-m", "benchmarks.peers", "quickstart", str(seed), str(folder)]).output
    return json.loads(output.splitlines()[-1])


def curves(side: str, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """For each seed and step, the seconds so far and the reward."""
    for seed in SEEDS:
        if not (file := folder / f"{side}_{seed}.json").exists():
            file.write_text(json.dumps({"ours": ours, "trl": trl}[side](seed, folder)))
    runs = [json.loads((folder / f"{side}_{seed}.json").read_text()) for seed in SEEDS]
    rewards = np.lib.stride_tricks.sliding_window_view([run["rewards"] for run in runs], WINDOW, axis=1).mean(2)
    return np.cumsum([run["seconds"] for run in runs], axis=1)[:, WINDOW - 1 :], rewards


def plot(sides: dict[str, tuple[np.ndarray, np.ndarray]], file: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    for name, (seconds, rewards) in sides.items():
        [line] = axes.plot(seconds.mean(0), rewards.mean(0), linewidth=2.5, label=f"{name}, mean of {len(SEEDS)} seeds")
        axes.plot(seconds.T, rewards.T, color=line.get_color(), alpha=0.25, linewidth=1)
    axes.set(xlabel="Seconds of training", ylabel=f"Reward, mean of {WINDOW} steps", xlim=0)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    sides = {"nemo_rl_lite": curves("ours", folder), "TRL": curves("trl", folder)}
    goal = sides["TRL"][1][:, -1].mean()
    for name, (seconds, rewards) in sides.items():
        reached = seconds.mean(0)[rewards.mean(0) >= goal]
        when = f"after {reached[0]:.0f} s" if len(reached) else "never"
        print(f"{name}: final rewards {rewards[:, -1].round(3)} in {seconds[:, -1].mean():.0f} s; at {goal:.3f} {when}")
    plot(sides, folder / "learning.png")


if __name__ == "__main__":
    main()
