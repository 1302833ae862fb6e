"""What became of a source's files, columns and rows, for the summary."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nemo_rl_lite.data.row import Note


@dataclass(frozen=True)
class SourceReport:
    path: str
    files: list[str] = field(default_factory=list)
    used: list[str] = field(default_factory=list)
    """The columns that give the tokens or the answer."""
    unused: list[str] = field(default_factory=list)
    """In GRPO, reward functions get these too."""
    remarks: list[tuple[Note, int | None]] = field(default_factory=list)
    """Each with the number of rows that it is about, if it is about rows."""

    def lines(self, are_warnings: bool) -> list[str]:
        return [_line(remark, rows) for remark, rows in self.remarks if remark.is_warning == are_warnings]

    @property
    def news(self) -> list[str]:
        """Why these rows are not those that a cache of format 1 holds."""
        return [_line(remark, rows) for remark, rows in self.remarks if remark.is_new]

    def as_json(self) -> dict[str, Any]:
        columns = {"used_columns": self.used, "unused_columns": self.unused}
        return {
            "path": self.path,
            "files": self.files,
            **columns,
            "notes": self.lines(False),
            "warnings": self.lines(True),
        }


def account_of(path: str, files: Iterable[Path], facts: dict[str, Any]) -> SourceReport:
    """From a cache entry's facts. One of format 1 has none of these."""
    remarks = [(Note(*remark), rows) for remark, rows in facts.get("remarks", [])]
    return SourceReport(path, list(map(str, files)), facts.get("used", []), facts.get("unused", []), remarks)


def never_met(leave_out: Collection[str], accounts: Iterable[SourceReport]) -> list[str]:
    said = "\n".join(remark.text for account in accounts for remark, _ in account.remarks if "leave_out" in remark.text)
    return [name for name in leave_out if repr(name.strip().lower()) not in said]


def _line(remark: Note, rows: int | None) -> str:
    return remark.text if rows is None else f"{remark.text} ({rows:,} row{'s' * (rows != 1)})"
