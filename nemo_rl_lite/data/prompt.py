"""A dataset row in the form that rollouts take."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Prompt:
    """A tokenised prompt, with the columns that its reward functions get."""

    tokens: np.ndarray
    """They end with the template's generation prompt, and leave room for at least one more."""
    content: str | list[dict[str, Any]]
    """What reward functions get as `prompts`: the row's string, or its messages."""
    columns: dict[str, Any]
    """The row's other columns, with None for those that only other rows have."""
    file: str = ""
    """The name of its entry in `data_path`."""
    row: int | None = None
    """Its place there, from 0, with dropped rows counted. A cache of format 1 may not know it."""
    start: dict[str, Any] | None = None
    """With an environment or a reward model: the `environment`, the `row` for `reset`, and what else is `rendered`."""

    @property
    def environment(self) -> str | None:
        return self.start["environment"] if self.start else None

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        """The schemas that it shows, if they are not those of `env.tools` alone."""
        return self.start["rendered"]["variables"].get("tools") if self.start else None

    @property
    def names_its_source(self) -> bool:
        """Whether the row has a `data_source` column, as verl's datasets do to mix sources in one file."""
        return isinstance(self.columns.get("data_source"), str)

    @property
    def source(self) -> str:
        return self.columns["data_source"] if self.names_its_source else self.file
