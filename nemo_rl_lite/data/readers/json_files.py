"""Reads JSON and JSON Lines files, in bounded memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from nemo_rl_lite.data.formats.columns import JsonFloat
from nemo_rl_lite.data.readers.json_layouts import AS_LINES, rows_within
from nemo_rl_lite.data.readers.records import MAX_ROW_SIZE, TOO_LARGE, Record, check_utf8
from nemo_rl_lite.data.sources import Source
from nemo_rl_lite.errors import UserError

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]+")


def read_json(text: IO[str], file: Path, source: Source) -> Iterator[Record]:
    may_wrap_rows = True  # until an object is itself a row
    for line, values, size in _json_objects(text, file):
        try:
            rows = rows_within(values, source) if may_wrap_rows else None
        except UserError as error:
            raise UserError(f"{file}, line {line}: {error}") from None
        if rows is None:
            may_wrap_rows = False
            if _has_a_value(values):
                yield Record(f"{file}, line {line}", values, size, "json")
            continue
        for number, row in enumerate(rows, 1):
            if _has_a_value(row):
                yield Record(f"{file}, row {number}", row, size // len(rows), "json")


def _has_a_value(row: dict[str, Any]) -> bool:
    return any(value not in (None, "") for value in row.values())


def _json_objects(text: IO[str], file: Path) -> Iterator[tuple[int, dict[str, Any], int]]:
    """Yields each object with its line and size. They may be in an array or not, and spread over lines in any way."""
    decoder = json.JSONDecoder(parse_float=JsonFloat)
    too_large = f"{TOO_LARGE} If it is one object around all rows: {AS_LINES}"
    buffer = ""
    position = 0
    line = 1
    in_array = False

    def read_more() -> bool:
        nonlocal buffer, position
        rest = buffer[position:]
        more = check_utf8(text.read(max(len(rest), 1 << 18)), file, line + rest.count("\n"))
        buffer = rest + more
        position = 0
        return bool(more)

    while position < len(buffer) or read_more():
        if buffer[position] == ("]" if in_array else "["):
            in_array = not in_array
            end = position + 1
        elif separator := _BETWEEN_ROWS.match(buffer, position):
            end = separator.end()
        else:
            try:
                values, end = decoder.raw_decode(buffer, position)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
                if cut_short and len(buffer) - position > MAX_ROW_SIZE:
                    raise UserError(f"{file}, line {line}: {too_large}") from None
                fault = json.JSONDecodeError(error.msg, buffer[position:], error.pos - position)
                if cut_short and read_more():
                    continue
                cause = f"{fault.msg.removesuffix(' at')} at line {line + fault.lineno - 1}, column {fault.colno}"
                raise UserError(f"{file}, line {line}: The row is not valid JSON: {cause}.") from None
            except (RecursionError, ValueError) as error:
                raise UserError(f"{file}, line {line}: The row cannot be read: {error}.") from None
            if end - position > MAX_ROW_SIZE:
                raise UserError(f"{file}, line {line}: {too_large}")
            if not isinstance(values, dict):
                raise UserError(f"{file}, line {line}: A row must be a JSON object, and this is {values!r:.60}.")
            yield line, values, end - position
        line += buffer.count("\n", position, end)
        position = end
    if in_array:
        raise UserError(f"{file}, line {line}: The file ends before its array does; it may be cut short.")
