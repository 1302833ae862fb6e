"""The columns of one row, found by name in any letter case, and read as text or as a structure."""

import ast
import json
from contextlib import suppress
from functools import lru_cache
from typing import Any, Self

from nemo_rl_lite.errors import UserError


class JsonFloat(float):
    """A float that remembers how the JSON file spelt it, such as 1.50."""

    spelling: str

    def __new__(cls, spelling: str | float) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number


class Columns:
    """The columns of one row. It records which of them have been used."""

    def __init__(self, values: dict[str, Any], file_type: str) -> None:
        self.values = values
        self.file_type = file_type
        self.present = {name: value for name, value in values.items() if value is not None and value == value}
        """The values that are neither null nor NaN."""
        self.used: set[str] = set()
        self.spellings: dict[str, list[str]] = {}
        """The columns' own names, by their normalised names."""
        for name in self.present:
            self.spellings.setdefault(normalize_name(name), []).append(name)

    def find(self, wanted: str) -> str | None:
        """Returns the column's own name, if it has a value here. A dotted name reaches into a column."""
        if wanted in self.present:
            return wanted
        if names := self.spellings.get(normalize_name(wanted)):
            if len(names) > 1:
                raise UserError(f"The columns {names} differ only in letter case, so either could be meant.")
            return names[0]
        value = self._nested(wanted) if "." in wanted else None
        if value is None:
            return None
        self.present[wanted] = value
        return wanted

    def first(self, *names: str) -> str | None:
        """Finds the first of these lower-case names, preferring one that is not blank.

        A table that mixes formats has blank cells in the columns of the other formats.
        """
        blank = None
        for name in names:
            if name not in self.spellings and "." not in name:
                continue
            if column := self.find(name):
                if self.present[column] != "":
                    return column
                blank = blank or column
        return blank

    def has(self, wanted: str) -> bool:
        """Whether the column exists, even if its value is null."""
        if any(normalize_name(name) == normalize_name(wanted) for name in self.values):
            return True
        outer, _, inner = wanted.rpartition(".")
        if not outer:
            return False
        column = self.find(outer)
        if not column:
            return self.has(outer)
        return isinstance(self.present[column], dict) and inner in self.present[column]

    def take(self, column: str) -> Any:
        """Returns the value, and marks its top-level column as used."""
        if column in self.values:
            self.used.add(column)
        else:
            self.used.add(self.find(column.partition(".")[0]) or column)
        return self.present[column]

    def text(self, column: str) -> str:
        return as_text(self.take(column), column)

    def _nested(self, wanted: str) -> Any:
        outer, _, key = wanted.rpartition(".")
        column = self.find(outer)
        value = self.present[column] if column else None
        if isinstance(value, str):
            value = parse_literal(value)
        if isinstance(value, list) and key.removeprefix("-").isdecimal() and -len(value) <= int(key) < len(value):
            return value[int(key)]
        return value.get(key) if isinstance(value, dict) else None


@lru_cache(1024)
def normalize_name(name: str) -> str:
    return name.strip().lower()


def is_empty(value: Any) -> bool:
    """Whether the value is null or empty, also as the text that a CSV file has for that."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return value is None or value in ([], {})


def as_text(value: Any, name: str) -> str:
    if isinstance(value, dict | list | bytes):
        raise UserError(f"{name!r} must be text, and is {value!r:.60}.")
    if isinstance(value, JsonFloat):
        return value.spelling
    return json.dumps(value) if isinstance(value, bool) else str(value)


def as_flag(value: Any) -> bool | None:
    """Reads true or false in any file format's spelling. Returns None for any other value."""
    spelling = normalize_name(str(value))
    if spelling in ("true", "1", "1.0"):
        return True
    if spelling in ("false", "0", "0.0"):
        return False
    return None


def parse_literal(text: str) -> Any:
    """JSON, or what pandas writes to CSV for a list or dict. None for other text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        return ast.literal_eval(text.strip()) if text.lstrip().startswith(("[", "{")) else None
    return None


def as_structure(value: Any, kind: type, name: str) -> Any:
    """A list or dict, also if it was saved as text."""
    structure = parse_literal(value) if isinstance(value, str) else value
    if not isinstance(structure, kind):
        raise UserError(f"{name} must be a JSON {'list' if kind is list else 'object'}, and is {value!r:.60}.")
    return structure


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item, keep) for key, item in value.items() if item is not None or key in keep}
    return [without_nulls(item, keep) for item in value] if isinstance(value, list) else value
