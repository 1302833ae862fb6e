"""The columns beside the prompt and the reply, such as `system` or `tools`. A known one is used, or else refused."""

from typing import Any

from nemo_rl_lite.algorithms.base import RowFormat
from nemo_rl_lite.data.formats.columns import (
    Columns,
    as_flag,
    as_structure,
    as_text,
    is_empty,
    normalize_name,
    parse_literal,
    without_nulls,
)
from nemo_rl_lite.data.formats.messages import REASONING_KEYS, MessageReader
from nemo_rl_lite.data.row import DropRow, Note, Row
from nemo_rl_lite.data.sources import Source
from nemo_rl_lite.errors import UserError

_TEMPLATE_FLAGS = ("enable_thinking", "reasoning_effort")
_FOR_THE_PROMPT = {"choices", "options", "context", "contexts", "passage", "documents", "history"}
_MEDIA = {"image", "images", "video", "videos", "audio", "audios", "image_url", "pixel_values"}
_WEIGHTS = {"weight", "sample_weight", "loss_weight"}
_PROMPTS = {"prompt", "instruction", "question", "input", "problem"}
_LABELS = {"label", "kto_tag"}
_READ = {"system", "system_prompt", "chat_template_kwargs", "tools", "functions", "history"}
_ALL_READ = {*_READ, *_TEMPLATE_FLAGS, *REASONING_KEYS}
_MEANT_TO_BE_SEEN = {*_FOR_THE_PROMPT, *_PROMPTS, *_READ}
_MARGIN = "margin"
_KNOWN = {*_MEANT_TO_BE_SEEN, *_MEDIA, *_WEIGHTS, *_LABELS, _MARGIN}


def with_context(prompt: str, columns: Columns, row: Row) -> str:
    """Appends `context`, which is Dolly's name for Alpaca's `input`."""
    column = columns.find("context")
    if not column or not isinstance(columns.present[column], str):
        return prompt
    context = columns.take(column)
    if context.strip() in prompt:
        return prompt
    row.note(f"{column!r} follows the instruction", new_in_v2=True)
    return f"{prompt}\n\n{context}"


def read(columns: Columns, row: Row, source: Source, reader: MessageReader, with_reasoning: bool) -> None:
    if source.system_key:
        _read_named_system(columns, row, source.system_key, f"data.{source.role}.system_key")
    if row.is_text or _ALL_READ.isdisjoint(columns.spellings):
        return
    if not source.system_key:
        _read_system(columns, row)
    _read_template_variables(columns, row)
    if column := columns.first("tools", "functions"):
        _read_tools(columns, row, column)
    if column := columns.find("history"):
        _read_history(columns, row, column, reader)
    column = columns.first(*REASONING_KEYS)
    if column and with_reasoning:
        _read_reasoning(columns, row, column)


def check_unused(columns: Columns, row: Row, source: Source, row_format: RowFormat) -> None:
    """Refuses or notes each column that has a known meaning and that nothing has read."""
    for column, value in columns.values.items():
        name = normalize_name(column)
        if name not in _KNOWN or column in columns.used or column not in columns.present or is_empty(value):
            continue
        trains_reply = row_format == RowFormat.DEMONSTRATIONS
        fix = f"set data.leave_out=[{name}] to do without it"
        if name in _LABELS:
            if not row.is_text and (trains_reply or "completion" in map(normalize_name, columns.used)):
                _check_label(columns, row, column)
        elif name in _WEIGHTS and row_format != RowFormat.PROMPTS and as_flag(value) is not True:
            raise UserError(f"The row has {column}={value!r:.40}, and all rows weigh alike. Repeat rows, or {fix}.")
        elif name == _MARGIN and row_format == RowFormat.SCORED_PAIRS:
            row.warn(f"{column!r} is not used, though TRL would ask that much of the scores' difference")
        elif name in _MEDIA:
            raise UserError(f"The row has {column!r}, and only text can be trained. Remove such rows, or {fix}.")
        elif name in _MEANT_TO_BE_SEEN and not _is_in_the_text(value, row):
            may_be_for_a_reward = row_format == RowFormat.PROMPTS and source.has_own_rewards
            if name in _FOR_THE_PROMPT and not row.is_text and not may_be_for_a_reward:
                fields = [f"{column}.{key}" for key in value] if isinstance(value, dict) else [column]
                placeholders = " or ".join("{" + field + "}" for field in fields)
                raise UserError(
                    f"The row has {column!r}, which the model would not see. Put it into the prompt with "
                    f"{placeholders} in data.default.prompt_file, or {fix}."
                )
            row.warn(f"{column!r} is not in the prompt, so the model does not see it")


def _read_named_system(columns: Columns, row: Row, name: str, setting: str) -> None:
    if row.is_text:
        raise UserError(f"Plain text has no place for a system prompt. Unset {setting}.")
    if column := columns.find(name):
        row.system = columns.text(column)
    elif not columns.has(name):
        raise UserError(f"The row has no {name!r} ({setting}), only {list(columns.values)!r:.300}.")


def _read_system(columns: Columns, row: Row) -> None:
    texts = {}
    for name in ("system", "system_prompt"):
        if column := columns.find(name):
            texts[name] = columns.text(column)
    row.system = "\n\n".join(dict.fromkeys(text for text in texts.values() if text))
    if row.system and row.system != texts.get("system"):
        row.note("'system_prompt' is the system prompt", new_in_v2=True)


def _read_template_variables(columns: Columns, row: Row) -> None:
    for name in _TEMPLATE_FLAGS:
        column = columns.find(name)
        value = columns.take(column) if column else None
        if not is_empty(value):
            flag = as_flag(value)
            row.template_flags[name] = value if flag is None else flag
    if column := columns.find("chat_template_kwargs"):
        value = columns.take(column)
        if value:
            row.variables |= without_nulls(as_structure(value, dict, column))


def _read_reasoning(columns: Columns, row: Row, column: str) -> None:
    value = columns.present[column]
    if not isinstance(row.reply, str) or not isinstance(value, str):
        return
    if len(value.split()) <= 1:  # some datasets have a flag of this name, which is `on` or `off`
        return
    reasoning = columns.text(column)
    if reasoning.strip() not in row.reply:
        row.reasoning = reasoning
        row.note(f"{column!r} is trained as the reply's reasoning", new_in_v2=True)


def _read_tools(columns: Columns, row: Row, column: str) -> None:
    value = columns.present[column]
    if normalize_name(column) == "functions":  # the older name, which also names other things
        functions = parse_literal(value) if isinstance(value, str) else value
        if not isinstance(functions, list) or not functions:
            return
        if not all(isinstance(function, dict) and "name" in function for function in functions):
            return
        value = [{"type": "function", "function": function} for function in functions]
        row.note(f"{column!r} is given to the chat template as tools", new_in_v2=True)
    columns.take(column)
    tools = as_structure(value, list, column) if value else []
    if tools:
        keep = () if columns.file_type == "arrow" else ("default", "const")  # where a schema can mean null
        row.variables["tools"] = [without_nulls(as_structure(tool, dict, "A tool"), keep) for tool in tools]


def _read_history(columns: Columns, row: Row, column: str, reader: MessageReader) -> None:
    """Reads messages, or pairs of a question and its reply as LLaMA-Factory has them."""
    turns = columns.present[column]
    if is_empty(turns):
        turns = []
    elif isinstance(turns, str):
        turns = parse_literal(turns)
    if not isinstance(turns, list) or (turns and _is_in_the_text(turns, row, whole_turns=True)):
        return
    if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in turns):
        pairs = turns
        turns = []
        for question, reply in pairs:
            turns.append({"role": "user", "content": question})
            turns.append({"role": "assistant", "content": reply})
    if all(isinstance(turn, dict) for turn in turns):
        columns.take(column)
        row.history = reader.read(turns, column)
    if row.history:
        row.note(f"{column!r} gives the earlier turns", new_in_v2=True)


def _check_label(columns: Columns, row: Row, column: str) -> None:
    """KTO's rows say whether their reply is a good one."""
    spelling = normalize_name(str(columns.present[column]))
    if spelling == "false":
        text = f"a row with {column}=false is dropped, as its reply is a bad one"
        raise DropRow(Note(text, is_warning=True, new_in_v2=True))
    if spelling == "true":
        columns.take(column)
    elif spelling in ("0", "0.0"):
        row.warn(f"a row with {column}=0 is trained like any other")


def _is_in_the_text(value: Any, row: Row, whole_turns: bool = False) -> bool:
    """Whether the model sees the value anyway, as when a dataset keeps the parts from which it made its prompts."""
    parts = [row.prompt, row.reply] if row.is_text or not row.prompt else [row.prompt]
    texts = [row.system]
    for part in parts:
        if isinstance(part, list):
            texts += [message["content"] for message in part]
        elif part:
            texts.append(part)
    wanted = [leaf.strip() for leaf in _leaves(value)]
    if whole_turns:
        return set(wanted) <= {text.strip() for text in texts}
    return all(any(leaf in text for text in texts) for leaf in wanted)


def _leaves(value: Any) -> list[str]:
    """Returns the texts in a value, at any depth, without the roles of messages."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        structure = parse_literal(value)
        if isinstance(structure, list | dict):
            value = structure
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "from")]
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    if value is None:
        return []
    return [str(value) if isinstance(value, bytes) else as_text(value, "")]
