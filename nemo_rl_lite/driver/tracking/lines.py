"""JSON Lines files that grow by one step at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nemo_rl_lite.driver.tracking.console import warn
from nemo_rl_lite.storage import atomic_files
from nemo_rl_lite.storage.plain import plain

METRICS, SAMPLES = "metrics.jsonl", "samples.jsonl"


def to_text(records: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(plain(record)) + "\n" for record in records)


def append(file: Path, records: Iterable[dict[str, Any]]) -> None:
    with atomic_files.naming(file), file.open("a") as stream:
        stream.write(to_text(records))


def read(file: Path) -> Iterator[dict[str, Any]]:
    """Skips lines that hold no object. A kill may cut the last one short."""
    return (record for line in _lines(file) if (record := _parsed(line)))


def rewind(file: Path, step: int) -> None:
    """Forgets the steps that a resumed run will take again, which at 0 are all of them, and repairs the file."""
    if not file.exists():
        return
    kept, bad = [], {}
    for number, line in enumerate(_lines(file), 1):
        at = _parsed(line).get("step")
        if isinstance(at, int) and step and at <= step:
            kept.append(line.decode("utf-8-sig").strip() + "\n")
        elif not isinstance(at, int) and line.endswith(b"\n"):
            bad[number] = line
    if bad:
        warn(f"{file} had {len(bad)} line(s) with no step, from line {min(bad)}. {_set_aside(file, bad.values())}")
    atomic_files.write_text(file.resolve(), "".join(kept))  # a link stays one, as it does when lines are added


def _set_aside(file: Path, bad: Iterable[bytes]) -> str:
    if not (content := b"".join(bad)).strip():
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
