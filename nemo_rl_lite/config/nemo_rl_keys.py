"""The table of NeMo-RL's keys in `nemo_rl_keys.yaml`, and the lookup of a key in it."""

import re
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from nemo_rl_lite.config.scorer import REWARD_MODEL, TEACHER

ALGORITHM_SECTIONS = ("grpo", "sft", "dpo", "rm", "distillation")
SCORER_SECTIONS = (TEACHER, REWARD_MODEL)
_ABBREVIATIONS = {"ALGORITHM": ",".join(ALGORITHM_SECTIONS), "SOURCE": "data.train,data.validation,data.default"}


class Fate(StrEnum):
    CARRIES_OVER = "carries over"
    TRANSLATED = "translated"
    NOT_NEEDED = "not needed"
    REFUSED = "refused"


@dataclass(frozen=True)
class Entry:
    """Some keys with one fate. The YAML file explains the fields."""

    fate: Fate
    keys: list[str]
    note: str = ""
    to: str | None = None
    unless: list[Any] | None = None

    def refuses(self, value: Any) -> bool:
        return self.fate is Fate.REFUSED and value is not None and value not in (self.unless or ())


@cache
def entries() -> list[Entry]:
    table = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    return [Entry(Fate(fate), **entry) for fate, listed in table.items() for entry in listed]


@cache
def entry_by_key() -> dict[str, Entry]:
    """A key may still end in `.*`."""
    return {key: entry for entry in entries() for pattern in entry.keys for key in expanded(pattern)}


def entry_of(key: str) -> Entry | None:
    table = entry_by_key()
    if key in table:
        return table[key]
    section = key
    while section:
        if f"{section}.*" in table:
            return table[f"{section}.*"]
        section = section.rpartition(".")[0]
    return None


def expanded(pattern: str) -> list[str]:
    for abbreviation, sections in _ABBREVIATIONS.items():
        pattern = pattern.replace(abbreviation, f"{{{sections}}}")
    braces = re.search(r"\{(.*?)\}", pattern)
    if not braces:
        return [pattern]
    return [key for choice in braces[1].split(",") for key in expanded(pattern.replace(braces[0], choice, 1))]
