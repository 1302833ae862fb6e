"""`report.html`: one file, with no script and nothing to fetch."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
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
LEADING_CHARTS = (
    *("val/accuracy", "val/loss", "val/reward", "train/accuracy", "train/margin", "train/loss", "train/reward"),
    *("train/grad_norm", "train/lr", "perf/tokens_per_second", "time/step"),
)
LEADING_CHARTS_WITH_REWARDS = (
    "val/reward",
    "train/reward",
    "train/completion_length",
    "train/entropy",
    "train/no_signal_share",
    "train/truncated_share",
    "train/grad_norm",
)
"""GRPO's loss stays near 0, and says nothing of progress."""
SIGNATURE = b"""<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
"""The line by which we know a report as one of ours."""
PHASES = ("sampling", "tools", "rewards", "logprobs", "training", "optimizer", "overhead", "weight_update", "teacher")
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777", "#332288", "#882255")
ENDINGS = {
    "done": "The episode came to its end.",
    "out_of_turns": "The episode ran out of turns.",
    "out_of_room": "The last text did not fit, and the episode ended there.",
    "failed": "The environment failed.",
}
MAX_POINTS = 300
WIDTH = 250
HEIGHT = 110


@dataclass(frozen=True)
class Chart:
    """One metric against the step, with a curve for each run that logged it."""

    name: str
    step_range: tuple[float, float]
    value_range: tuple[float, float]
    curves: dict[int, np.ndarray]
    """By the run's number: [points, 2], in the drawing's own units."""


def first_and_last(samples: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the samples of the first step and the last, and likewise of the first validation and the last."""
    first_by_split: dict[str, list[dict[str, Any]]] = defaultdict(list)
    last_by_split: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for sample in samples:
        split = sample.get("split", "train")
        first = first_by_split[split]
        last = last_by_split[split]
        if last and last[0]["step"] != sample["step"]:
            last.clear()
        if not first or first[0]["step"] == sample["step"]:
            first.append(sample)
        else:
            last.append(sample)
    return list(chain(*first_by_split.values(), *last_by_split.values()))


def check_room(file: Path) -> None:
    """Raises `UserError` if writing the report would replace a file that is not one."""
    if os.path.lexists(file) and not (file.is_file() and SIGNATURE in next(manifest.probes(file), b"")):
        raise UserError(f"{file} is in the way: no run wrote it. Move it, or set another output_dir.")


def write(file: Path, folders: Mapping[str, Path], samples: Sequence[dict[str, Any]] = ()) -> None:
    """Writes one report that overlays the runs in `folders`, under their keys."""
    check_room(file)
    runs = {name: list(lines.read(folder / lines.METRICS)) for name, folder in folders.items()}
    mean_times = {name: _mean_times(run) for name, run in runs.items()}
    page = _template().render(
        title=file.parent.name,
        runs=list(runs),
        charts=[_chart(name, list(runs.values())) for name in _charted_metrics(runs.values())],
        times={name: times for name, times in mean_times.items() if times},
        samples=_by_split(samples),
        phases=PHASES,
        endings=ENDINGS,
        colour=lambda index: COLOURS[index % len(COLOURS)],
        dashes=lambda index: 3 * (index // len(COLOURS)),
    )
    atomic_files.write_text(file, page.encode(errors="replace").decode())  # JSON can hold a lone surrogate


@cache
def _template() -> Template:
    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    return Environment(autoescape=True, trim_blocks=True, undefined=StrictUndefined).from_string(source)


def _by_split(samples: Sequence[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """Groups the samples by split, with the latest first."""
    splits = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: -sample["step"]):
        splits[sample.get("split", "train")].append(plain(sample))
    return splits


def _charted_metrics(runs: Iterable[list[dict[str, Any]]]) -> list[str]:
    """Returns the metrics that get a chart, in the page's order. The phases' times share a bar instead."""
    logged: set[str] = set()
    for line in chain.from_iterable(runs):
        logged.update(name for name, value in line.items() if value is not None)
    has_rewards = ("train/completion_length" in logged or "val/reward" in logged) and "time/teacher" not in logged
    leading = LEADING_CHARTS_WITH_REWARDS if has_rewards else LEADING_CHARTS
    others = [name for name in logged - {"step", *leading} if name == "time/step" or not name.startswith("time/")]
    return [name for name in leading if name in logged] + sorted(others)


def _chart(name: str, runs: list[list[dict[str, Any]]]) -> Chart:
    curves = {}
    for index, run in enumerate(runs):
        points = [(line["step"], line[name]) for line in run if line.get(name) is not None]
        if points:
            bins = np.array_split(np.array(points, float), min(MAX_POINTS, len(points)))
            curves[index] = np.array([points_in_bin.mean(axis=0) for points_in_bin in bins])
    all_points = np.concatenate(list(curves.values()))
    low = all_points.min(axis=0)
    high = all_points.max(axis=0)
    for index, curve in curves.items():
        fractions = np.divide(curve - low, high - low, out=np.full_like(curve, 0.5), where=high > low)
        x = fractions[:, 0] * WIDTH
        y = (1 - fractions[:, 1]) * HEIGHT
        curves[index] = np.column_stack([x, y]).round(1)
    return Chart(name, (low[0], high[0]), (low[1], high[1]), curves)


def _mean_times(run: list[dict[str, Any]]) -> dict[str, float]:
    """Returns the mean seconds of each phase that took any."""
    steps = [line for line in run if "time/step" in line]
    if not steps:
        return {}
    means = {phase: fmean(line.get(f"time/{phase}", 0) for line in steps) for phase in PHASES}
    return {phase: seconds for phase, seconds in means.items() if seconds > 0}
