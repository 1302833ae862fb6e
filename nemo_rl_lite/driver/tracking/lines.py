"""JSON Lines files that grow by one step at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nemo_rl_lite.driver.tracking.console import warn
from nemo_rl_lite.storage import atomic_files
from nemo_rl_lite.storage.plain import plain

METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"


def to_text(records: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(plain(record)) + "\n" for record in records)


def append(file: Path, records: Iterable[dict[str, Any]]) -> None:
    with atomic_files.naming(file), file.open("a") as stream:
        stream.write(to_text(records))


def read(file: Path) -> Iterator[dict[str, Any]]:
    """Yields the file's objects, and skips other lines. A kill may have cut the last one short."""
    for line in _lines(file):
        record = _parsed(line)
        if record:
            yield record


def rewind(file: Path, step: int) -> None:
    """Forgets the steps that a resumed run will take again, which at 0 are all of them, and repairs the file."""
    if not file.exists():
        return
    kept = []
    damaged = {}
    for number, line in enumerate(_lines(file), 1):
        line_step = _parsed(line).get("step")
        if not isinstance(line_step, int):
            if line.endswith(b"\n"):  # a last line that a kill cut short needs no warning
                damaged[number] = line
        elif step > 0 and line_step <= step:
            kept.append(line.decode("utf-8-sig").strip() + "\n")
    if damaged:
        whereabouts = _set_aside(file, b"".join(damaged.values()))
        warn(f"{file} had {len(damaged)} line(s) with no step, from line {min(damaged)}. {whereabouts}")
    atomic_files.write_text(file.resolve(), "".join(kept))  # a link stays one, as it does when lines are added


def _set_aside(file: Path, content: bytes) -> str:
    """Keeps damaged lines in a file beside theirs, and returns a sentence that says where."""
    if not content.strip():
        return "They were blank, and have been removed."
    aside = atomic_files.free_name(file.with_name(f"{file.name}.damaged"))
    with atomic_files.naming(aside):
        aside.write_bytes(content)
    return f"They are now in {aside}."


def _lines(file: Path) -> Iterator[bytes]:
    if file.is_file():
        with file.open("rb") as stream:
            yield from stream


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line.decode("utf-8-sig"))
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}
