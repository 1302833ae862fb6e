"""A recipe while it is being written, with all that there is to say about it."""

from collections import defaultdict
from typing import Any

from nemo_rl_lite.algorithms import ALGORITHMS
from nemo_rl_lite.algorithms.base import RowFormat
from nemo_rl_lite.conversion.nemo_config import NemoConfig
from nemo_rl_lite.errors import UserError, as_text

SHOWN_KEYS = 3
SHOWN_CHARACTERS = 60


class Draft:
    """Translators read NeMo-RL's keys from it, and write ours to it."""

    def __init__(self, config: NemoConfig) -> None:
        self.config = config
        self.settings: dict[str, Any] = {}
        self.remarks: list[str] = []
        self.not_needed: list[str] = []
        self.refused_with_experts: dict[str, str] = {}
        """By key, what to say if the model turns out to have experts."""
        self._refused: dict[str, dict[str, Any]] = defaultdict(dict)

    @property
    def algorithm(self) -> str:
        return self.config.algorithms[0]

    @property
    def row_format(self) -> RowFormat:
        return ALGORITHMS[self.algorithm].row_format

    def has(self, key: str) -> bool:
        """Whether the key is there, if only as null."""
        return key in self.config.values

    def get(self, key: str, default: Any = None) -> Any:
        value = self.config.values.get(key)
        return default if value is None else value

    def number(self, key: str, default: Any = None) -> Any:
        """For a value that a translator computes with. The schema judges those that are only passed on."""
        value = self.get(key, default)
        if value is not None and not isinstance(value, int | float):
            raise UserError(f"{key} must be a number, and is {value!r}.")
        return value

    def set(self, key: str, value: Any) -> None:
        """None leaves our default."""
        if value is not None:
            self.settings[key] = value

    def warn(self, text: str) -> None:
        self.remarks.append(f"Warning: {text}")

    def refuse(self, key: str, why: str, value: Any = None) -> None:
        self._refused[why][key] = self.get(key) if value is None else value

    def raise_if_refused(self) -> None:
        if self._refused:
            lines = [f"  {_listed(values)}\n    {why}" for why, values in self._refused.items()]
            raise UserError("\n".join([f"{self.config.file} cannot run here with the same meaning:", *lines]))


def _listed(values: dict[str, Any]) -> str:
    shown = []
    for key, value in list(values.items())[:SHOWN_KEYS]:
        text = as_text(value)
        shown.append(f"{key} = {text}" if len(text) <= SHOWN_CHARACTERS else key)
    more = f", and {len(values) - SHOWN_KEYS} more keys" if len(values) > SHOWN_KEYS else ""
    return ", ".join(shown) + more
