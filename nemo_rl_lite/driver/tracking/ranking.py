"""The table that ends a sweep."""

from collections.abc import Collection, Mapping
from pathlib import Path

from nemo_rl_lite.driver.tracking import lines
from nemo_rl_lite.planning.plan import Plan

USUAL = ("val/reward", "val/loss", "train/reward", "train/loss")


def table(plans: Mapping[str, Plan], unfinished: Collection[str]) -> str:
    """By the last value of `checkpointing.metric_name`, or else of the validation metric. The best comes first."""
    rows = []
    for name, plan in plans.items():
        saving, last = plan.settings.checkpointing, dict[str, float]()
        for line in lines.read(Path(plan.settings.output_dir, lines.METRICS)):
            last |= line
        metric = next((key for key in (saving.metric_name, *USUAL) if key and last.get(key) is not None), "")
        highest_first = saving.ranks_highest_first if metric == saving.metric_name else "loss" not in metric
        order = name in unfinished, not metric, metric, last.get(metric, 0) * (-1 if highest_first else 1)
        value, state = f"{last[metric]:.4f}" if metric else "", "unfinished" if name in unfinished else "finished"
        rows.append((order, [name, metric, value, str(last.get("step", 0)), state]))
    cells = [["point", "metric", "value", "steps", "state"], *(row for _, row in sorted(rows))]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
