"""A prompt file wraps each row's question, and a system prompt file goes before it."""

import re
from functools import cache
from string import Formatter

from nemo_rl_lite.data.formats.columns import Columns, as_text, parse_literal
from nemo_rl_lite.data.row import DropRow, Row
from nemo_rl_lite.data.sources import Source
from nemo_rl_lite.errors import UserError

_BRACES = "Write a brace that is text twice, as in \\boxed{{}}."
_QUESTION = ""
"""The name of the field `{}`."""


@cache
def parse_prompt_file(template: str) -> list[tuple[str, str | None]]:
    """Returns each stretch of text with the field after it: a column's name, `_QUESTION`, or None."""
    try:
        found = list(Formatter().parse(template))
    except ValueError as error:
        raise UserError(f"{error}. {_BRACES}") from None
    for text, name, format_spec, conversion in found:
        if name is None:
            continue
        if format_spec or conversion or not re.fullmatch(r"[\w. -]*", name):
            raise UserError(f"{{{name}...}} is neither {{}} nor a column's name. {_BRACES}")
        if command := re.search(r"\\(?:boxed|fbox|text|frac|sqrt)$", text):
            raise UserError(f"The braces after {text[command.start() :]} would be filled in. {_BRACES}")
    pieces = [(text, _QUESTION if name == "0" else name) for text, name, _, _ in found]
    names = [name for _, name in pieces if name is not None]
    if not names or names.count(_QUESTION) > 1:
        raise UserError(f"It needs one {{}} where the question goes, and has {names.count(_QUESTION)}. {_BRACES}")
    return pieces


def apply_prompt_files(columns: Columns, row: Row, source: Source) -> None:
    if row.is_text and (source.prompt or source.system_prompt):
        raise UserError(f"Plain text has no prompt for a prompt file. Set it to none in data.{source.role}.")
    if source.system_prompt:
        row.system = "\n\n".join(filter(None, [source.system_prompt, row.system]))
        row.note("the system prompt file comes first", new_in_v2=True)
    if not source.prompt:
        return
    row.note("the prompt file wraps the question", new_in_v2=True)
    if isinstance(row.prompt, str):
        row.prompt = _fill(source.prompt, row.prompt, columns)
        return
    for message in row.prompt or row.reply:
        if isinstance(message, dict) and message["role"] == "user":
            message["content"] = _fill(source.prompt, message["content"], columns)
            return
    raise UserError("The row has no user message for the prompt file to wrap.")


def _fill(template: str, question: str, columns: Columns) -> str:
    if not question.strip():
        raise DropRow
    text = ""
    has_question = False
    for piece, name in parse_prompt_file(template):
        text += piece
        if name == _QUESTION:
            text += question
            has_question = True
        elif name is not None:
            text += _field(name, columns)
    if not has_question and not all(part.strip() in text for part in question.split("\n\n")):
        raise UserError("The prompt file leaves out the question. Put {} where it goes.")
    return text


def _field(name: str, columns: Columns) -> str:
    """Returns a column's text, with each item of a list on its own line."""
    column = columns.find(name)
    if not column:
        if columns.has(name):
            return ""
        raise UserError(
            f"The prompt file has {{{name}}}, and the row has only {list(columns.values)!r:.300}. {_BRACES}"
        )
    value = columns.take(column)
    items = parse_literal(value) if columns.file_type == "csv" and isinstance(value, str) else value
    if isinstance(items, list):
        return "\n".join(as_text(item, name) for item in items)
    return as_text(value, name)
