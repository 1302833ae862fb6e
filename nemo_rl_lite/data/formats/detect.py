"""Detects a row's format from its columns: which one is the prompt, and which the reply or the answer."""

import json
from collections.abc import Iterable
from typing import Any

from nemo_rl_lite.algorithms.base import RowFormat
from nemo_rl_lite.data.formats import extra_columns, preferences, pretokenized
from nemo_rl_lite.data.formats.columns import Columns, as_text, normalize_name
from nemo_rl_lite.data.formats.environments import environment_of
from nemo_rl_lite.data.formats.messages import MessageReader, holds_messages, note_number_spelling
from nemo_rl_lite.data.formats.prompt_files import apply_prompt_files
from nemo_rl_lite.data.row import DropRow, Message, Row, as_messages
from nemo_rl_lite.data.sources import Source
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.replies.reasoning import open_tag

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
    if source.holds_pairs:
        known.update(preferences.PROMPT_COLUMNS, preferences.REPLY_COLUMNS)
    return len({normalize_name(name) for name in names} & {normalize_name(name) for name in known})


def no_prompt_message(names: Iterable[str], source: Source) -> str:
    if source.holds_pairs:
        return preferences.no_pair_message(list(names), source)
    return (
        f"No column holds a prompt: there are {list(names)!r:.300}, and the known ones are {', '.join(_REPLY_OF)}. "
        f"Name yours with data.{source.role}.input_key and output_key, or text_key."
    )


def parse_row(values: dict[str, Any], file_type: str, source: Source, row_format: RowFormat) -> Row:
    """Raises `DropRow` for a row with nothing to learn from."""
    row = Row("", environment=environment_of(values, source))
    has_class = bool(row.environment and source.env.environments[row.environment])
    if has_class and not source.keys and not Columns(values, file_type).first(*_REPLY_OF):
        values = values | {"prompt": ""}  # the environment's `reset` gives all of it
    columns = Columns(_without_left_out(values, source, row) if source.leave_out else values, file_type)
    row.used = columns.used
    may_be_tokenised = row_format == RowFormat.DEMONSTRATIONS and not source.keys
    if may_be_tokenised and pretokenized.is_tokenised(columns, text_columns=_REPLY_OF):
        pretokenized.read(columns, row)
        return row

    reader = MessageReader(row, file_type, source.leave_out)
    _check_named_columns(columns, source)
    if row_format.holds_pairs:
        _read_pair(columns, row, source, reader)
        extra_columns.check_unused(columns, row, source, row_format)
        return row

    row_kind, column = _prompt_column(columns, source)
    in_prompt = _read_prompt(columns, row, source, row_kind, column, reader)
    if row_format == RowFormat.PROMPTS:
        row.columns = {name: value for name, value in values.items() if name not in in_prompt}
        _read_answer(columns, row, source, row_kind, column)
    else:
        _read_reply(columns, row, source, row_kind, column, reader)
    with_reasoning = row_format != RowFormat.PROMPTS and not source.output_key
    extra_columns.read(columns, row, source, reader, with_reasoning)
    if has_class and isinstance(row.prompt, str) and not row.prompt.strip():
        row.prompt = [{"role": "user", "content": ""}]
        row.used.discard(column)
    apply_prompt_files(columns, row, source)
    extra_columns.check_unused(columns, row, source, row_format)
    return row


def _without_left_out(values: dict[str, Any], source: Source, row: Row) -> dict[str, Any]:
    for name in set(map(normalize_name, values)).intersection(source.leave_out):
        was_read = name in (*_REPLY_OF, *_REPLIES, "system", "tools", "chat_template_kwargs")
        row.note(f"the column {name!r} is left out (data.leave_out)", new_in_v2=was_read)
    return {name: value for name, value in values.items() if normalize_name(name) not in source.leave_out}


def _check_named_columns(columns: Columns, source: Source) -> None:
    for setting, name in source.keys.items():
        if not columns.find(name) and not columns.has(name):
            raise UserError(
                f"The row has no {name!r} (data.{source.role}.{setting}), only {list(columns.values)!r:.300}."
            )


def _read_pair(columns: Columns, row: Row, source: Source, reader: MessageReader) -> None:
    preferences.read_replies(columns, row, source, reader)
    names = [source.input_key] if source.input_key else preferences.PROMPT_COLUMNS
    column = columns.find(source.input_key) if source.input_key else columns.first(*names)
    if column:
        row_kind = "prompt" if source.input_key else normalize_name(column)
        _read_prompt(columns, row, source, row_kind, column, reader)
    if isinstance(row.reply, str) and not any(map(columns.has, names)):
        row.is_text = True
        row.note("with no prompt, the two sides are plain text, and what they begin with is their prompt")
    else:
        preferences.settle_prompt(row)
    extra_columns.read(columns, row, source, reader, with_reasoning=False)
    row.history = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in row.history]
    if (
        source.prompt
        and not row.is_text
        and not any(turn["role"] == "user" for turn in as_messages(row.prompt, "user"))
    ):
        raise UserError("The two conversations have no question in common for the prompt file to wrap.")
    apply_prompt_files(columns, row, source)


def _read_prompt(
    columns: Columns, row: Row, source: Source, row_kind: str, column: str, reader: MessageReader
) -> set[str]:
    """Returns the columns that make up the prompt."""
    if row_kind in ("messages", "conversations") or holds_messages(columns.present[column], may_be_text=True):
        row.prompt = reader.read(columns.take(column), column)
    else:
        row.prompt = columns.text(column)
        note_number_spelling(columns.present[column], row)
    in_prompt = {column}
    if row_kind == "instruction":  # Alpaca's format
        if input_column := columns.find("input"):
            in_prompt.add(input_column)
            parts = [as_text(row.prompt, column), columns.text(input_column)]
            row.prompt = "\n\n".join(part for part in parts if part.strip())
        if isinstance(row.prompt, str) and not source.prompt_file:
            row.prompt = extra_columns.with_context(row.prompt, columns, row)
    return in_prompt


def _prompt_column(columns: Columns, source: Source) -> tuple[str, str]:
    """Returns the row's kind, which is a key of `_REPLY_OF`, and the column that holds its prompt."""
    if key := source.text_key or source.input_key:
        column = columns.find(key)
        if not column:
            raise DropRow
        row_kind = "text" if source.text_key else "prompt"
        return row_kind, column
    if column := columns.first(*_REPLY_OF):
        return normalize_name(column), column
    if any(map(columns.has, _REPLY_OF)):
        raise DropRow
    raise UserError(no_prompt_message(columns.present, source))


def _reply_names(columns: Columns, source: Source, row_kind: str, prompt_column: str) -> list[str]:
    """Where the reply may be, best first."""
    if source.output_key:
        return [source.output_key]
    paired = _REPLY_OF[row_kind]
    if not paired:
        return []
    if source.input_key and holds_messages(columns.present[prompt_column], may_be_text=True):
        return [paired]
    names = (*_SOLUTIONS, *_REPLIES) if row_kind == "problem" else (paired, *_REPLIES)
    return [name for name in names if name != normalize_name(prompt_column)]


def _read_reply(
    columns: Columns, row: Row, source: Source, row_kind: str, prompt_column: str, reader: MessageReader
) -> None:
    names = _reply_names(columns, source, row_kind, prompt_column)
    has_own_reply = isinstance(row.prompt, list) and any(turn["role"] == "assistant" for turn in row.prompt)
    column = columns.find(names[0]) if names else None
    if names and not source.output_key and (not column or columns.present[column] == ""):
        if not has_own_reply:
            names += [name for name in (*_SOLUTIONS, *_ANSWERS) if name != normalize_name(prompt_column)]
        column = _other_reply(columns, names)
    if column:
        if holds_messages(columns.present[column], may_be_text=columns.file_type == "csv"):
            row.reply = reader.read(columns.take(column), column)
        else:
            row.reply = columns.text(column)
            note_number_spelling(columns.present[column], row)
    elif source.output_key:
        raise DropRow
    elif row_kind == "text":
        row.reply = as_text(row.prompt, prompt_column)
        row.prompt = ""
        row.is_text = True
    elif isinstance(row.prompt, list):
        row.reply = row.prompt
        row.prompt = []
    elif any(map(columns.has, names)):
        raise DropRow
    else:
        raise UserError(
            f"SFT needs a reply, and the row has no value for {_REPLY_OF.get(row_kind) or 'completion'!r}. "
            f"If another of {list(columns.values)!r:.300} holds it, name that with data.{source.role}.output_key."
        )


def _other_reply(columns: Columns, names: list[str]) -> str | None:
    """A reply that is missing in one row is not made up for by a bare answer, or by another column's solution."""
    there = [name for name in names if columns.has(name)]
    if there and there[0] in _REPLIES:  # a table that mixes formats has several of these
        return columns.first(*(name for name in there if name in _REPLIES))
    return columns.first(*there[:1])


def _read_answer(columns: Columns, row: Row, source: Source, row_kind: str, prompt_column: str) -> None:
    """Sets the `answer` that reward functions get, and takes a finished reply off the end of the prompt."""
    names = _reply_names(columns, source, row_kind, prompt_column)
    if source.output_key:
        answer_column = columns.find(source.output_key)
        column = answer_column
    else:
        reply_names = [] if row_kind == "problem" else names  # there the reply is a whole solution
        answer_column = columns.find("answer") or columns.first(*reply_names)
        column = answer_column or columns.first(*_ANSWERS, *_SOLUTIONS, *names)
    answer = _answer_in(columns, column) if column else None

    if isinstance(row.prompt, list) and row.prompt and row.prompt[-1]["role"] == "assistant":
        has_answer = bool(column or source.output_key or columns.has("answer")) or not source.rewards_take_answer
        if _is_marked_as_prefix(row.prompt[-1]) or (normalize_name(prompt_column) == "prompt" and has_answer):
            row.note("sampling continues the prompt's last turn, which is the assistant's", new_in_v2=True)
        elif answer_column:
            row.prompt.pop()
            row.warn(
                f"the assistant's last turn is left out, as {answer_column!r} is the answer; "
                "prefix=true on it continues it"
            )
        else:
            column = None
            answer = _as_answer(row.prompt.pop())
    if answer is not None or source.output_key:
        row.columns["answer"] = answer
    if column:
        columns.take(column)
    is_blank = answer in (None, []) or not str(answer).strip()
    if is_blank and source.rewards_take_answer and not source.has_own_rewards:
        row.warn("the answer is empty, so the rewards that read it give no score")


def _answer_in(columns: Columns, column: str) -> Any:
    """A reply that is given as messages stands for the text of the last one."""
    value = columns.present[column]
    ends_with_message = isinstance(value, list) and value and isinstance(value[-1], dict)
    if ends_with_message and normalize_name(column) != "answer":
        return value[-1].get("content", value)
    return value


def _is_marked_as_prefix(turn: Message) -> bool:
    """Whether the turn has `prefix` (DeepSeek's and Mistral's APIs), `partial` (Qwen's, Kimi's) or open reasoning."""
    flags = [turn.pop(key, None) for key in ("prefix", "partial")]
    return any(flags) or bool(open_tag(turn["content"]))


def _as_answer(turn: Message) -> str:
    """A turn that only calls tools is asked to be matched in its calls."""
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", []))
    return turn["content"] or "\n".join(f"<tool_call>{call}</tool_call>" for call in calls)
