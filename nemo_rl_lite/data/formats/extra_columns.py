"""The columns beside the prompt and the reply. One whose meaning is known is used, or else refused."""

from typing import Any

from nemo_rl_lite.algorithms.base import RowFormat
from nemo_rl_lite.data.formats.columns import (
    Columns,
    as_flag,
    as_structure,
    as_text,
    folded,
    is_empty,
    parsed,
    without_nulls,
)
from nemo_rl_lite.data.formats.messages import REASONING_KEYS, MessageReader
from nemo_rl_lite.data.row import DropRow, Message, Note, Row
from nemo_rl_lite.data.sources import Source
from nemo_rl_lite.errors import UserError

_VARIABLES = ("enable_thinking", "reasoning_effort")
_FOR_THE_PROMPT = {"choices", "options", "context", "contexts", "passage", "documents", "history"}
_MEDIA = {"image", "images", "video", "videos", "audio", "audios", "image_url", "pixel_values"}
_WEIGHTS = {"weight", "sample_weight", "loss_weight"}
_PROMPTS = {"prompt", "instruction", "question", "input", "problem"}
_LABELS = {"label", "kto_tag"}
_READ = {"system", "system_prompt", "chat_template_kwargs", "tools", "functions", "history"}
_ALL_READ = {*_READ, *_VARIABLES, *REASONING_KEYS}
_KNOWN = {*_FOR_THE_PROMPT, *_MEDIA, *_WEIGHTS, *_PROMPTS, *_LABELS, *_READ}


def with_context(prompt: str, cells: Columns, row: Row) -> str:
    """Dolly's name for Alpaca's `input`."""
    column = cells.find("context")
    if not column or not isinstance(context := cells.present[column], str):
        return prompt
    if cells.take(column).strip() in prompt:
        return prompt
    row.note(f"{column!r} follows the instruction", is_new=True)
    return f"{prompt}\n\n{context}"


def read(cells: Columns, row: Row, reader: MessageReader, is_sft: bool) -> None:
    if row.is_text or _ALL_READ.isdisjoint(cells.spellings):
        return
    _read_system(cells, row)
    for name in _VARIABLES:
        if (column := cells.find(name)) and not is_empty(value := cells.take(column)):
            row.switches[name] = value if (flag := as_flag(value)) is None else flag
    if (column := cells.find("chat_template_kwargs")) and (value := cells.take(column)):
        row.variables |= without_nulls(as_structure(value, dict, column))
    if column := cells.first("tools", "functions"):
        _read_tools(cells, row, column)
    if column := cells.find("history"):
        _read_history(cells, row, column, reader)
    column = cells.first(*REASONING_KEYS)
    if not (is_sft and column and isinstance(row.reply, str) and isinstance(cells.present[column], str)):
        return
    # Some datasets have a switch of this name, which is `on` or `off`.
    if len(cells.present[column].split()) > 1 and (reasoning := cells.text(column)).strip() not in row.reply:
        row.reasoning = reasoning
        row.note(f"{column!r} is trained as the reply's reasoning", is_new=True)


def check_the_rest(cells: Columns, row: Row, source: Source, row_format: RowFormat) -> None:
    """Of the columns that nothing has read."""
    for column, value in cells.values.items():
        name = folded(column)
        if name not in _KNOWN or column in cells.used or column not in cells.present or is_empty(value):
            continue
        fix = f"set data.leave_out=[{name}] to do without it"
        if (
            name in _LABELS
            and not row.is_text
            and (row_format == RowFormat.DEMONSTRATIONS or "completion" in map(folded, cells.used))
        ):
            _check_label(cells, row, column)
        elif name in _WEIGHTS and row_format == RowFormat.DEMONSTRATIONS and as_flag(value) is not True:
            raise UserError(f"The row has {column}={value!r:.40}, and all rows weigh alike. Repeat rows, or {fix}.")
        elif name in _MEDIA:
            raise UserError(f"The row has {column!r}, and only text can be trained. Remove such rows, or {fix}.")
        elif name in (*_FOR_THE_PROMPT, *_PROMPTS, *_READ) and not _is_in_the_text(value, row):
            # A reward of the user's may be what it is for.
            if (
                name not in _FOR_THE_PROMPT
                or row.is_text
                or (row_format == RowFormat.PROMPTS and source.has_own_rewards)
            ):
                row.note(f"{column!r} is not in the prompt, so the model does not see it", True)
            else:
                fields = [f"{column}.{key}" for key in value] if isinstance(value, dict) else [column]
                raise UserError(
                    f"The row has {column!r}, which the model would not see. Put it into the prompt with "
                    f"{' or '.join(f'{{{field}}}' for field in fields)} in data.default.prompt_file, or {fix}."
                )


def _read_system(cells: Columns, row: Row) -> None:
    texts = {column: cells.text(column) for name in ("system", "system_prompt") if (column := cells.find(name))}
    row.system = "\n\n".join(dict.fromkeys(text for text in texts.values() if text))
    if row.system and row.system != texts.get(cells.find("system") or ""):
        row.note("'system_prompt' is the system prompt", is_new=True)


def _read_tools(cells: Columns, row: Row, column: str) -> None:
    value = cells.present[column]
    if folded(column) == "functions":  # the older name, which also names other things
        value = parsed(value) if isinstance(value, str) else value
        if not (isinstance(value, list) and value and all(isinstance(one, dict) and "name" in one for one in value)):
            return
        value = [{"type": "function", "function": function} for function in value]
        row.note(f"{column!r} is given to the chat template as tools", is_new=True)
    cells.take(column)
    if value and (tools := as_structure(value, list, column)):
        keep = () if cells.storage == "arrow" else ("default", "const")  # where a schema can mean null
        row.variables["tools"] = [without_nulls(as_structure(tool, dict, "A tool"), keep) for tool in tools]


def _read_history(cells: Columns, row: Row, column: str, reader: MessageReader) -> None:
    """Pairs of a question and its reply, as LLaMA-Factory has them, or messages."""
    value = cells.present[column]
    turns = [] if is_empty(value) else parsed(value) if isinstance(value, str) else value
    if not isinstance(turns, list) or (turns and _is_in_the_text(turns, row, whole_turns=True)):
        return
    if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in turns):
        roles = "user", "assistant"
        turns = [{"role": role, "content": text} for pair in turns for role, text in zip(roles, pair, strict=True)]
    if all(isinstance(turn, dict) for turn in turns):
        cells.take(column)
        row.history = reader.read(turns, column)
    if row.history:
        row.note(f"{column!r} gives the earlier turns", is_new=True)


def _check_label(cells: Columns, row: Row, column: str) -> None:
    """KTO's rows say whether their reply is a good one."""
    spelling = folded(str(cells.present[column]))
    if spelling == "false":
        raise DropRow(Note(f"a row with {column}=false is dropped, as its reply is a bad one", True, is_new=True))
    if spelling == "true":
        cells.take(column)
    elif spelling in ("0", "0.0"):
        row.note(f"a row with {column}=0 is trained like any other", True)


def _is_in_the_text(value: Any, row: Row, whole_turns: bool = False) -> bool:
    """As when a dataset keeps the parts from which it made its prompts."""
    parts = [part for part in (row.prompt, row.reply if row.is_text or not row.prompt else "") if part]
    turns: list[Message] = [turn for part in parts if isinstance(part, list) for turn in part]
    texts = [*(part for part in parts if isinstance(part, str)), row.system, *(turn["content"] for turn in turns)]
    if whole_turns:
        return all(leaf.strip() in map(str.strip, texts) for leaf in _leaves(value))
    return all(any(leaf.strip() in text for text in texts) for leaf in _leaves(value))


def _leaves(value: Any) -> list[str]:
    if isinstance(value, str) and value.startswith(("[", "{")) and isinstance(inner := parsed(value), list | dict):
        value = inner
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "from")]
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [] if value is None else [str(value) if isinstance(value, bytes) else as_text(value, "")]
