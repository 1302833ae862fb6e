"""The settings under `env`."""

from typing import Annotated

from pydantic import Field

from nemo_rl_lite.config.section import Count, Home, Positive, Section


class EnvConfig(Section):
    """The rewards that score completions, and the tools that the model may call."""

    rewards: Annotated[list[Home], Field(min_length=1)] = ["math"]
    """Each is `math`, `exact_match`, `format`, `length`, `package.module:function` or `file.py:function`."""
    reward_weights: list[float] | None = None
    """One weight for each reward. Unset: 1 each."""
    tools: list[Home] = []
    """Python functions that the model may call, named like rewards."""
    timeout_seconds: Positive = 30.0
    """The longest that one call of a reward or a tool may take."""
    num_workers: Count | None = None
    """Processes that run rewards and tools. Unset: half the cores, and at most 16."""
    score_in_dry_run: bool = True
    """A dry run calls your own rewards once, on a made-up completion."""
