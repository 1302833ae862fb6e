"""Recognises a row's shape from its columns: which is the prompt, and which the reply or the answer."""

import json
from collections.abc import Iterable
from typing import Any

from nemo_rl_lite.algorithms.base import RowFormat
from nemo_rl_lite.data.formats import extra_columns, pretokenized
from nemo_rl_lite.data.formats.columns import Columns, as_text, folded
from nemo_rl_lite.data.formats.messages import MessageReader, holds_messages, remark_on_spelling
from nemo_rl_lite.data.formats.prompt_files import apply_prompt_files
from nemo_rl_lite.data.row import DropRow, Message, Row
from nemo_rl_lite.data.sources import Source
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.replies.reasoning import open_tag

__all__ = ["Message", "Row", "count_known_columns", "no_shape", "recognise"]

# In order of precedence: the column that holds the prompt, and the one that holds its reply.
_REPLY_OF = {
    "messages": None,
    "conversations": None,
    "prompt": "completion",
    "instruction": "output",
    "question": "answer",
    "input": "output",
    "text": None,
    "problem": "solution",
}
_REPLIES = ("completion", "output", "answer")
_SOLUTIONS = ("solution", "generated_solution", "response")
_ANSWERS = ("reward_model.ground_truth", "ground_truth", "expected_answer")


def count_known_columns(names: Iterable[str], source: Source) -> int:
    named = [part for key in source.keys.values() for part in (key, key.partition(".")[0])]
    known = {*_REPLY_OF, *_REPLIES, *_SOLUTIONS, *_ANSWERS, "input_ids", *named}
    return len({folded(name) for name in names} & {folded(name) for name in known})


def no_shape(names: Iterable[str], source: Source) -> str:
    return (
        f"No column holds a prompt: there are {list(names)!r:.300}, and the known ones are {', '.join(_REPLY_OF)}. "
        f"Name yours with data.{source.role}.input_key and output_key, or text_key."
    )


def recognise(values: dict[str, Any], storage: str, source: Source, row_format: RowFormat) -> Row:
    """Raises `DropRow` for a row with nothing to learn from."""
    row = Row("")
    cells = Columns(_without_left_out(values, source, row) if source.leave_out else values, storage)
    row.used = cells.used
    if (
        row_format == RowFormat.DEMONSTRATIONS
        and not source.keys
        and pretokenized.is_tokenised(cells, text_columns=_REPLY_OF)
    ):
        pretokenized.read(cells, row)
        return row

    reader = MessageReader(row, storage, source.leave_out)
    shape, column = _prompt_column(cells, source)
    if shape in ("messages", "conversations") or holds_messages(cells.present[column], True):
        row.prompt = reader.read(cells.take(column), column)
    else:
        row.prompt = cells.text(column)
        remark_on_spelling(cells.present[column], row)
    in_prompt = {column}
    if shape == "instruction" and (extra := cells.find("input")):
        in_prompt.add(extra)
        parts = as_text(row.prompt, column), cells.text(extra)
        row.prompt = "\n\n".join(part for part in parts if part.strip())
    if shape == "instruction" and isinstance(row.prompt, str) and not source.prompt_file:
        row.prompt = extra_columns.with_context(row.prompt, cells, row)

    if row_format == RowFormat.PROMPTS:
        row.columns = {name: value for name, value in values.items() if name not in in_prompt}
        _read_answer(cells, row, source, shape, column)
    else:
        _read_reply(cells, row, source, shape, column, reader)
    extra_columns.read(cells, row, reader, is_sft=row_format != RowFormat.PROMPTS and not source.output_key)
    apply_prompt_files(cells, row, source)
    extra_columns.check_the_rest(cells, row, source, row_format)
    return row


def _without_left_out(values: dict[str, Any], source: Source, row: Row) -> dict[str, Any]:
    for name in set(map(folded, values)).intersection(source.leave_out):
        was_read = name in (*_REPLY_OF, *_REPLIES, "system", "tools", "chat_template_kwargs")
        row.note(f"the column {name!r} is left out (data.leave_out)", is_new=was_read)
    return {name: value for name, value in values.items() if folded(name) not in source.leave_out}


def _prompt_column(cells: Columns, source: Source) -> tuple[str, str]:
    """The shape, and the column that holds its prompt."""
    for setting, name in source.keys.items():
        if not cells.find(name) and not cells.has(name):
            raise UserError(
                f"The row has no {name!r} (data.{source.role}.{setting}), only {list(cells.values)!r:.300}."
            )
    if key := source.text_key or source.input_key:
        if not (column := cells.find(key)):
            raise DropRow
        return "text" if source.text_key else "prompt", column
    if column := cells.first(*_REPLY_OF):
        return folded(column), column
    if any(map(cells.has, _REPLY_OF)):
        raise DropRow
    raise UserError(no_shape(cells.present, source))


def _reply_names(cells: Columns, source: Source, shape: str, prompt_column: str) -> list[str]:
    """Where the reply may be, best first."""
    if source.output_key:
        return [source.output_key]
    if not (paired := _REPLY_OF[shape]):
        return []
    if source.input_key and holds_messages(cells.present[prompt_column], True):
        return [paired]
    names = (*_SOLUTIONS, *_REPLIES) if shape == "problem" else (paired, *_REPLIES)
    return [name for name in names if name != folded(prompt_column)]


def _read_reply(
    cells: Columns, row: Row, source: Source, shape: str, prompt_column: str, reader: MessageReader
) -> None:
    names = _reply_names(cells, source, shape, prompt_column)
    has_own_reply = isinstance(row.prompt, list) and any(turn["role"] == "assistant" for turn in row.prompt)
    column = cells.find(names[0]) if names else None
    if names and not source.output_key and (not column or cells.present[column] == ""):
        names += [name for name in (*_SOLUTIONS, *_ANSWERS) if name != folded(prompt_column) and not has_own_reply]
        column = _other_reply(cells, names)
    if column:
        if holds_messages(cells.present[column], cells.storage == "csv"):
            row.reply = reader.read(cells.take(column), column)
        else:
            row.reply = cells.text(column)
            remark_on_spelling(cells.present[column], row)
    elif source.output_key:
        raise DropRow
    elif shape == "text":
        row.prompt, row.reply, row.is_text = "", as_text(row.prompt, prompt_column), True
    elif isinstance(row.prompt, list):
        row.prompt, row.reply = [], row.prompt
    elif any(map(cells.has, names)):
        raise DropRow
    else:
        raise UserError(
            f"SFT needs a reply, and the row has no value for {_REPLY_OF.get(shape) or 'completion'!r}. "
            f"If another of {list(cells.values)!r:.300} holds it, name that with data.{source.role}.output_key."
        )


def _other_reply(cells: Columns, names: list[str]) -> str | None:
    """A reply that is missing in one row is not made up for by a bare answer, or by another column's solution."""
    there = [name for name in names if cells.has(name)]
    if there and there[0] in _REPLIES:  # a table of several shapes has several of these
        return cells.first(*(name for name in there if name in _REPLIES))
    return cells.first(*there[:1])


def _read_answer(cells: Columns, row: Row, source: Source, shape: str, prompt_column: str) -> None:
    names = _reply_names(cells, source, shape, prompt_column)
    replies = [] if shape == "problem" and not source.output_key else names
    column = cells.find(source.output_key) if source.output_key else cells.find("answer") or cells.first(*replies)
    fallback = None if column or source.output_key else cells.first(*_ANSWERS, *_SOLUTIONS, *names)
    reference = cells.present[found] if (found := column or fallback) else None
    if (
        isinstance(reference, list)
        and reference
        and isinstance(reference[-1], dict)
        and folded(found or "") != "answer"
    ):
        reference = reference[-1].get("content", reference)

    if isinstance(row.prompt, list) and row.prompt and row.prompt[-1]["role"] == "assistant":
        last = row.prompt[-1]
        has_answer = bool(found or source.output_key or cells.has("answer")) or not source.rewards_take_answer
        if _is_marked_as_opening(last) or (folded(prompt_column) == "prompt" and has_answer):
            row.note("sampling continues the prompt's last turn, which is the assistant's", is_new=True)
        elif column:
            row.prompt.pop()
            row.note(
                f"the assistant's last turn is left out, as {column!r} is the answer; prefix=true on it continues it",
                True,
            )
        else:
            found, reference = None, _as_answer(row.prompt.pop())
    if reference is not None or source.output_key:
        row.columns["answer"] = reference
    if found:
        cells.take(found)
    is_blank = reference in (None, []) or not str(reference).strip()
    if is_blank and source.rewards_take_answer and not source.has_own_rewards:
        row.note("the answer is empty, so the rewards that read it give no score", True)


def _is_marked_as_opening(turn: Message) -> bool:
    """With the flag of DeepSeek's and Mistral's APIs or that of Qwen's and Kimi's, or by reasoning that is open."""
    flags = [turn.pop(key, None) for key in ("prefix", "partial")]
    return any(flags) or bool(open_tag(turn["content"]))


def _as_answer(turn: Message) -> str:
    """A turn that only calls tools is asked to be matched in its calls."""
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", []))
    return turn["content"] or "\n".join(f"<tool_call>{call}</tool_call>" for call in calls)
