"""What became of a source's files, columns and rows, for the run's summary."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nemo_rl_lite.data.row import Note


@dataclass(frozen=True)
class SourceReport:
    """The report on one entry of `data_path`."""

    path: str
    files: list[str] = field(default_factory=list)
    used: list[str] = field(default_factory=list)
    """The columns that give the tokens or the answer."""
    unused: list[str] = field(default_factory=list)
    """The other columns. Reward functions get these too."""
    notes: list[tuple[Note, int | None]] = field(default_factory=list)
    """Each note with the number of rows that have it, or None for a note about files."""

    def lines(self, are_warnings: bool) -> list[str]:
        return [_line(note, rows) for note, rows in self.notes if note.is_warning == are_warnings]

    @property
    def changes_since_format_1(self) -> list[str]:
        """Why these rows differ from those in a cache of format 1."""
        return [_line(note, rows) for note, rows in self.notes if note.new_in_v2]

    def as_json(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "files": self.files,
            "used_columns": self.used,
            "unused_columns": self.unused,
            "notes": self.lines(are_warnings=False),
            "warnings": self.lines(are_warnings=True),
        }


def report_of(path: str, files: Iterable[Path], metadata: dict[str, Any]) -> SourceReport:
    """Reads the report from a cache entry's metadata. An entry of format 1 has none of these keys."""
    return SourceReport(
        path=path,
        files=[str(file) for file in files],
        used=metadata.get("used", []),
        unused=metadata.get("unused", []),
        notes=[(Note(*note), rows) for note, rows in metadata.get("remarks", [])],
    )


def unmatched_leave_out(leave_out: Collection[str], reports: Iterable[SourceReport]) -> list[str]:
    """Returns the entries of `data.leave_out` that applied to no row."""
    texts = [note.text for report in reports for note, _ in report.notes]
    applied = "\n".join(text for text in texts if "leave_out" in text)
    return [name for name in leave_out if repr(name.strip().lower()) not in applied]


def _line(note: Note, rows: int | None) -> str:
    if rows is None:
        return note.text
    unit = "row" if rows == 1 else "rows"
    return f"{note.text} ({rows:,} {unit})"
