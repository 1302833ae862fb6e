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
    place: str
    """The file and line, for messages."""
    values: dict[str, Any]
    size: int
    storage: str
    """`json`; `csv`, where all is text; or `arrow`, which adds a null for each key that only other rows have."""


def checked(text: str, file: Path, first_line: int) -> str:
    if not text.isascii() and (found := _UNDECODED_BYTE.search(text)):
        line = first_line + text.count("\n", 0, found.start())
        raise UserError(f"{file}, line {line}: The text is not UTF-8. Save the file as UTF-8.")
    return text
