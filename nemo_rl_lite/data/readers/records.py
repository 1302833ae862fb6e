"""A row as a file holds it, and the limits that hold for every format."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from nemo_rl_lite.errors import UserError

MAX_ROW_SIZE = 8_000_000
"""Characters; about two million tokens."""
TOO_LARGE = f"The row has more than {MAX_ROW_SIZE:,} characters, which is the limit."
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


class Record(NamedTuple):
    """One row as a file holds it, before its format is detected."""

    place: str
    """The file and line, for messages."""
    values: dict[str, Any]
    size: int
    file_type: str
    """`json`; `csv`, where all is text; or `arrow`, which adds a null for each key that only other rows have."""


def check_utf8(text: str, file: Path, first_line: int) -> str:
    """Returns the text, or raises if some of its bytes could not be decoded."""
    if text.isascii():
        return text
    if found := _UNDECODED_BYTE.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise UserError(f"{file}, line {line}: The text is not UTF-8. Save the file as UTF-8.")
    return text
