"""The table that ends a sweep."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from nemo_rl_lite.driver.tracking import lines
from nemo_rl_lite.planning.plan import Plan

DEFAULT_METRICS = ("val/reward", "val/loss", "train/reward", "train/loss")
"""Without `checkpointing.metric_name`, a point is ranked by the first of these that it has logged."""
HEADINGS = ["point", "metric", "value", "steps", "state"]


@dataclass(frozen=True)
class PointResult:
    """How far one point of a sweep came, and the last value of the metric that ranks it."""

    name: str
    is_finished: bool
    steps: int
    metric: str = ""
    """Empty if the point has logged none."""
    value: float = 0.0
    higher_is_better: bool = True

    def sort_key(self) -> tuple[bool, bool, str, float, str]:
        badness = -self.value if self.higher_is_better else self.value
        return not self.is_finished, not self.metric, self.metric, badness, self.name

    def cells(self) -> list[str]:
        value = f"{self.value:.4f}" if self.metric else ""
        state = "finished" if self.is_finished else "unfinished"
        return [self.name, self.metric, value, str(self.steps), state]


def table(plans: Mapping[str, Plan], unfinished: Collection[str]) -> str:
    """Returns a line for each point, with the best first and the unfinished last."""
    results = [_read_result(name, plan, name not in unfinished) for name, plan in plans.items()]
    results.sort(key=PointResult.sort_key)
    rows = [HEADINGS, *(result.cells() for result in results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _read_result(name: str, plan: Plan, is_finished: bool) -> PointResult:
    latest: dict[str, float] = {}
    for line in lines.read(Path(plan.settings.output_dir, lines.METRICS)):
        latest |= line
    steps = int(latest.get("step", 0))
    checkpointing = plan.settings.checkpointing
    chosen = checkpointing.metric_name
    if chosen and latest.get(chosen) is not None:
        return PointResult(name, is_finished, steps, chosen, latest[chosen], checkpointing.ranks_highest_first)
    for metric in DEFAULT_METRICS:
        if latest.get(metric) is not None:
            return PointResult(name, is_finished, steps, metric, latest[metric], "loss" not in metric)
    return PointResult(name, is_finished, steps)
