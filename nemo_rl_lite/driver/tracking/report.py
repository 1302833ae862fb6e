"""`report.html`: one file, with no script and nothing to fetch."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined, Template

from nemo_rl_lite.driver.tracking import lines
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.storage import atomic_files, manifest
from nemo_rl_lite.storage.plain import plain

NAME = "report.html"
FIRST = ("val/loss", "train/loss", "train/grad_norm", "train/lr", "perf/tokens_per_second", "time/step")
FIRST_WITH_REWARDS = (
    *("val/reward", "train/reward", "train/completion_length", "train/entropy"),
    *("train/no_signal_share", "train/truncated_share", "train/grad_norm"),
)
"""GRPO's loss stays near 0, and says nothing of progress."""
SIGNATURE = b"""<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
PHASES = ("sampling", "tools", "rewards", "logprobs", "training", "optimizer", "overhead")
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
MOST_POINTS = 300
WIDTH, HEIGHT = 250, 110


@dataclass(frozen=True)
class Chart:
    name: str
    steps: tuple[float, float]
    values: tuple[float, float]
    curves: dict[int, np.ndarray]
    """By the run's number: [points, 2], in the drawing's own units."""


def first_and_last(samples: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those of the first step and of the last, and likewise of the first validation and the last."""
    firsts: dict[str, list[dict[str, Any]]] = defaultdict(list)
    lasts: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for sample in samples:
        first, last = firsts[split := sample.get("split", "train")], lasts[split]
        if last and last[0]["step"] != sample["step"]:
            last.clear()
        (first if not first or first[0]["step"] == sample["step"] else last).append(sample)
    return [sample for some in (*firsts.values(), *lasts.values()) for sample in some]


def check_room(file: Path) -> None:
    if os.path.lexists(file) and not (file.is_file() and SIGNATURE in next(manifest.probes(file), b"")):
        raise UserError(f"{file} is in the way: no run wrote it. Move it, or set another output_dir.")


def write(file: Path, folders: Mapping[str, Path], samples: Sequence[dict[str, Any]] = ()) -> None:
    """Overlays the runs in `folders`."""
    check_room(file)
    runs = {name: list(lines.read(folder / lines.METRICS)) for name, folder in folders.items()}
    logged = {key for run in runs.values() for line in run for key, value in line.items() if value is not None}
    first = FIRST_WITH_REWARDS if "train/completion_length" in logged or "val/reward" in logged else FIRST
    names = [name for name in first if name in logged]
    names += sorted(name for name in logged - {"step", *first} if not name.startswith("time/") or name == "time/step")
    page = _template().render(
        title=file.parent.name,
        runs=list(runs),
        charts=[_chart(name, list(runs.values())) for name in names],
        times={name: times for name, run in runs.items() if (times := _mean_times(run))},
        samples=_by_split(samples),
        phases=PHASES,
        colour=lambda at: COLOURS[at % len(COLOURS)],
        dashes=lambda at: 3 * (at // len(COLOURS)),
    )
    atomic_files.write_text(file, page.encode(errors="replace").decode())  # JSON can hold half of a character


@cache
def _template() -> Template:
    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    return Environment(autoescape=True, trim_blocks=True, undefined=StrictUndefined).from_string(source)


def _by_split(samples: Sequence[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """The latest first."""
    splits = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: -sample["step"]):
        splits[sample.get("split", "train")].append(plain(sample))
    return splits


def _chart(name: str, runs: list[list[dict[str, Any]]]) -> Chart:
    curves = {}
    for at, run in enumerate(runs):
        if points := [(line["step"], line[name]) for line in run if line.get(name) is not None]:
            parts = np.array_split(np.array(points, float), min(MOST_POINTS, len(points)))
            curves[at] = np.array([part.mean(0) for part in parts])
    every = np.concatenate(list(curves.values()))
    low, high = every.min(0), every.max(0)
    for at, curve in curves.items():
        shares = np.divide(curve - low, high - low, out=np.full_like(curve, 0.5), where=high > low)
        curves[at] = np.c_[shares[:, 0] * WIDTH, (1 - shares[:, 1]) * HEIGHT].round(1)
    return Chart(name, (low[0], high[0]), (low[1], high[1]), curves)


def _mean_times(run: list[dict[str, Any]]) -> dict[str, float]:
    steps = [line for line in run if "time/step" in line]
    means = {phase: fmean(line.get(f"time/{phase}", 0) for line in steps) for phase in PHASES} if steps else {}
    return {phase: seconds for phase, seconds in means.items() if seconds > 0}
