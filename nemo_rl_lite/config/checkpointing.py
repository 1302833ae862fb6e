"""The settings under `checkpointing`."""

from typing import Annotated

from pydantic import Field

from nemo_rl_lite.config.section import QUOTED, Count, Section


class CheckpointingConfig(Section):
    """When to save checkpoints, and which of them to keep."""

    enabled: bool = True
    """Save checkpoints: periodically, at the end, and when asked to stop."""
    save_period: Count = 100
    """Save every so many steps."""
    keep_top_k: Count | None = 2
    """Checkpoints to keep: the best by `metric_name` and the newest, or else this many of the newest. `null`
    keeps all."""
    metric_name: Annotated[str, Field(pattern="^(train|val)/")] | None = None
    """The metric that ranks checkpoints, such as `val/reward`. A checkpoint whose step lacks it ranks last."""
    higher_is_better: bool | None = None
    """Unset: yes, unless the metric is a loss."""
    checkpoint_must_save_by: Annotated[str, Field(pattern=r"^(\d+:){0,3}\d+$"), QUOTED] | None = None
    """A budget from the job's start, as `DD:HH:MM:SS` or its last parts: save and exit before it runs out."""

    @property
    def ranks_highest_first(self) -> bool:
        if self.higher_is_better is not None:
            return self.higher_is_better
        return "loss" not in str(self.metric_name)

    @property
    def budget_seconds(self) -> int | None:
        if self.checkpoint_must_save_by is None:
            return None
        parts = reversed(self.checkpoint_must_save_by.split(":"))
        return max(1, sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False)))
