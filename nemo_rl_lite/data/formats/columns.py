"""A row's values, found by name in any letter case, and read as text or as a structure."""

import ast
import json
from contextlib import suppress
from functools import lru_cache
from typing import Any, Self

from nemo_rl_lite.errors import UserError


class Decimal(float):
    """A JSON number, such as 1.50, that keeps the way in which it was written."""

    spelling: str

    def __new__(cls, spelling: str | float) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number


class Columns:
    def __init__(self, values: dict[str, Any], storage: str) -> None:
        self.values, self.storage = values, storage
        self.present = {name: value for name, value in values.items() if value is not None and value == value}  # NaN
        self.used: set[str] = set()
        self.spellings: dict[str, list[str]] = {}
        for name in self.present:
            self.spellings.setdefault(folded(name), []).append(name)

    def find(self, wanted: str) -> str | None:
        """The column's own name, if it has a value here. A dotted name reaches into a column."""
        if wanted in self.present:
            return wanted
        if names := self.spellings.get(folded(wanted)):
            if len(names) > 1:
                raise UserError(f"The columns {names} differ only in letter case, so either could be meant.")
            return names[0]
        if "." in wanted and (value := self._nested(wanted)) is not None:
            self.present[wanted] = value
            return wanted
        return None

    def first(self, *names: str) -> str | None:
        """The first of these lower-case names that is filled. A table of several shapes has empty cells."""
        blank = None
        for name in names:
            if (name in self.spellings or "." in name) and (column := self.find(name)):
                if self.present[column] != "":
                    return column
                blank = blank or column
        return blank

    def has(self, wanted: str) -> bool:
        """Also if its value is null."""
        if any(folded(name) == folded(wanted) for name in self.values):
            return True
        outer, _, inner = wanted.rpartition(".")
        if not outer or not (column := self.find(outer)):
            return bool(outer) and self.has(outer)
        return isinstance(self.present[column], dict) and inner in self.present[column]

    def take(self, column: str) -> Any:
        self.used.add(column if column in self.values else self.find(column.partition(".")[0]) or column)
        return self.present[column]

    def text(self, column: str) -> str:
        return as_text(self.take(column), column)

    def _nested(self, wanted: str) -> Any:
        outer, _, key = wanted.rpartition(".")
        value = self.present[column] if (column := self.find(outer)) else None
        if isinstance(value, str):
            value = parsed(value)
        if isinstance(value, list) and key.removeprefix("-").isdecimal() and -len(value) <= int(key) < len(value):
            return value[int(key)]
        return value.get(key) if isinstance(value, dict) else None


@lru_cache(1024)
def folded(name: str) -> str:
    return name.strip().lower()


def is_empty(value: Any) -> bool:
    """Also as a CSV file has it."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return value is None or value in ([], {})


def as_text(value: Any, name: str) -> str:
    if isinstance(value, dict | list | bytes):
        raise UserError(f"{name!r} must be text, and is {value!r:.60}.")
    if isinstance(value, Decimal):
        return value.spelling
    return json.dumps(value) if isinstance(value, bool) else str(value)


def as_flag(value: Any) -> bool | None:
    """None if it is neither true nor false, in any file's spelling."""
    return {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}.get(folded(str(value)))


def parsed(text: str) -> Any:
    """JSON, or what pandas writes to CSV for a list or dict. None for other text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        return ast.literal_eval(text.strip()) if text.lstrip().startswith(("[", "{")) else None
    return None


def as_structure(value: Any, kind: type, name: str) -> Any:
    """A list or dict, also if it was saved as text."""
    structure = parsed(value) if isinstance(value, str) else value
    if not isinstance(structure, kind):
        raise UserError(f"{name} must be a JSON {'list' if kind is list else 'object'}, and is {value!r:.60}.")
    return structure


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item, keep) for key, item in value.items() if item is not None or key in keep}
    return [without_nulls(item, keep) for item in value] if isinstance(value, list) else value
