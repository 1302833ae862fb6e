"""A prompt file wraps each row's question, and a system prompt file goes before it."""

import re
from functools import cache
from pathlib import Path
from string import Formatter
from typing import TYPE_CHECKING, Any

from nemo_rl_lite.data.formats.columns import Columns, as_text, parsed
from nemo_rl_lite.data.row import DropRow, Row
from nemo_rl_lite.errors import UserError

if TYPE_CHECKING:
    from nemo_rl_lite.data.sources import Source

_BRACES = "Write a brace that is text twice, as in \\boxed{{}}."


def read_text(path: str) -> str:
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"The file cannot be read: {error}.") from None
    if not text.strip():
        raise UserError("The file is empty.")
    return text


@cache
def pieces_of(template: str) -> list[tuple[str, str | None]]:
    """Each stretch of text, and the field after it: empty for the question, or a column's name."""
    try:
        found = list(Formatter().parse(template))
    except ValueError as error:
        raise UserError(f"{error}. {_BRACES}") from None
    for text, name, form, conversion in found:
        if name is not None and (form or conversion or not re.fullmatch(r"[\w. -]*", name)):
            raise UserError(f"{{{name}...}} is neither {{}} nor a column's name. {_BRACES}")
        if name is not None and re.search(r"\\(?:boxed|fbox|text|frac|sqrt)$", text):
            raise UserError(f"The braces after {text[text.rindex(chr(92)) :]} would be filled in. {_BRACES}")
    pieces = [(text, "" if name == "0" else name) for text, name, _, _ in found]
    names = [name for _, name in pieces if name is not None]
    if not names or names.count("") > 1:
        raise UserError(f"It needs one {{}} where the question goes, and has {names.count('')}. {_BRACES}")
    return pieces


def apply_prompt_files(cells: Columns, row: Row, source: "Source") -> None:
    if row.is_text and (source.prompt or source.system_prompt):
        raise UserError(f"Plain text has no prompt for a prompt file. Set it to none in data.{source.role}.")
    if source.system_prompt:
        row.system = "\n\n".join(filter(None, [source.system_prompt, row.system]))
        row.note("the system prompt file comes first", is_new=True)
    if not source.prompt:
        return
    row.note("the prompt file wraps the question", is_new=True)
    if isinstance(row.prompt, str):
        row.prompt = _filled(source.prompt, row.prompt, cells)
        return
    turns = row.prompt or row.reply
    if not (first := next((turn for turn in turns if isinstance(turn, dict) and turn["role"] == "user"), None)):
        raise UserError("The row has no user message for the prompt file to wrap.")
    first["content"] = _filled(source.prompt, first["content"], cells)


def _filled(template: str, question: str, cells: Columns) -> str:
    if not question.strip():
        raise DropRow
    text = ""
    for piece, name in pieces_of(template):
        text += piece + ("" if name is None else _field(name, cells) if name else question)
    if not any(name == "" for _, name in pieces_of(template)) and not all(
        part.strip() in text for part in question.split("\n\n")
    ):
        raise UserError("The prompt file leaves out the question. Put {} where it goes.")
    return text


def _field(name: str, cells: Columns) -> str:
    if column := cells.find(name):
        value: Any = cells.take(column)
        if cells.storage == "csv" and isinstance(value, str) and isinstance(items := parsed(value), list):
            value = items
        return "\n".join(as_text(item, name) for item in value) if isinstance(value, list) else as_text(value, name)
    if cells.has(name):
        return ""
    raise UserError(f"The prompt file has {{{name}}}, and the row has only {list(cells.values)!r:.300}. {_BRACES}")
