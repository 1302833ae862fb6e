"""Reads the two replies of a preference pair, and finds the prompt where they imply it."""

from typing import Any

from nemo_rl_lite.data.formats.columns import Columns, as_structure, as_text, is_empty, parse_literal
from nemo_rl_lite.data.formats.messages import MessageReader
from nemo_rl_lite.data.row import DropRow, Message, Note, Row, as_messages
from nemo_rl_lite.data.sources import Source
from nemo_rl_lite.errors import UserError

PROMPT_COLUMNS = ("prompt", "instruction", "question", "input", "problem", "context", "messages", "conversations")
"""In order of precedence. Some datasets repeat the chosen conversation as `messages`."""
REPLY_COLUMNS = ("chosen", "rejected", "completions", "response1", "response2")
PREFERENCE = "overall_preference"
"""In HelpSteer3's rows: below 0 if `response1` is the better one, and above 0 if `response2` is."""
SAME_REPLIES = Note("dropped, with the same reply twice")


def no_pair_message(names: list[str], source: Source) -> str:
    return (
        f"No columns hold a preference pair: there are {names!r:.300}, and the known ones are chosen and rejected, or "
        f"ranked completions. Name yours with data.{source.role}.chosen_key and rejected_key."
    )


def read_replies(columns: Columns, row: Row, source: Source, reader: MessageReader) -> None:
    """Sets the row's two replies, as two strings or as two lists of messages."""
    names = (source.chosen_key or "chosen", source.rejected_key or "rejected")
    chosen_column, rejected_column = map(columns.find, names)
    ranked_column = None if source.chosen_key or source.rejected_key else columns.first("completions")
    if ranked_column and not is_empty(columns.present[ranked_column]) and not _has_any(columns, *names):
        values = _by_rank(columns.take(ranked_column), ranked_column)
    elif chosen_column and rejected_column:
        values = [columns.take(chosen_column), columns.take(rejected_column)]
    elif all(map(columns.has, ("response1", "response2", PREFERENCE))) and not any(map(columns.has, names)):
        values = _by_preference(columns)
    elif all(map(columns.has, names)) or columns.has("completions"):
        raise DropRow
    else:
        raise UserError(no_pair_message(list(columns.values), source))
    replies = [_reply(value, name, reader) for value, name in zip(values, names, strict=True)]
    if not all(reply.strip() if isinstance(reply, str) else reply for reply in replies):
        raise DropRow
    if replies[0] == replies[1]:
        raise DropRow(SAME_REPLIES)
    if not all(isinstance(reply, str) for reply in replies):
        replies = [as_messages(reply, "assistant") for reply in replies]
    row.reply, row.rejected = replies


def settle_prompt(row: Row) -> None:
    """Leaves in `row.prompt` all that comes before the replies. It holds the prompt's own column, if there is one."""
    if isinstance(row.reply, list) and isinstance(row.rejected, list):
        are_whole = [reply[0]["role"] != "assistant" for reply in (row.reply, row.rejected)]
        if all(are_whole):
            _split_conversations(row, row.reply, row.rejected)
            return
        if any(are_whole):
            raise UserError("One side of the pair is a whole conversation, and the other only a reply.")
    if isinstance(row.prompt, list):
        _check_last_turn(row, row.prompt)
    elif not row.prompt.strip():
        raise DropRow(Note("dropped, with no prompt"))
    elif all(isinstance(reply, str) and reply.startswith(row.prompt) for reply in (row.reply, row.rejected)):
        row.warn("both replies begin with the prompt, which the model then sees twice")


def _has_any(columns: Columns, *names: str) -> bool:
    """A table that mixes formats has blank cells in the columns of the other formats."""
    return any(not is_empty(columns.present[column]) for column in filter(None, map(columns.find, names)))


def _by_rank(value: Any, column: str) -> list[Any]:
    """Reads NeMo-RL's `completions`, of which the one with the lower rank is preferred."""
    entries = [as_structure(entry, dict, f"An entry of {column!r}") for entry in as_structure(value, list, column)]
    if len(entries) != 2:
        raise UserError(f"{column!r} has {len(entries)} entries, and a pair has two. Give each pair its own row.")
    for entry in entries:
        if "completion" not in entry or not isinstance(entry.get("rank"), int | float):
            raise UserError(f"An entry of {column!r} needs a completion, and a number as its rank: {entry!r:.100}.")
    if entries[0]["rank"] == entries[1]["rank"]:
        raise DropRow(Note("dropped, with two replies of the same rank"))
    if any(entry["completion"] is None for entry in entries):
        raise DropRow
    return [entry["completion"] for entry in sorted(entries, key=lambda entry: entry["rank"])]


def _by_preference(columns: Columns) -> list[Any]:
    found = [columns.find(name) for name in ("response1", "response2", PREFERENCE)]
    if not all(found):
        raise DropRow
    first, second, preference = (columns.take(str(column)) for column in found)
    if isinstance(preference, str):
        preference = parse_literal(preference)
    if not isinstance(preference, int | float):
        raise UserError(f"{PREFERENCE!r} must be a number, whose sign says which response is better.")
    if not preference:
        raise DropRow(Note("dropped, with no preference between the two replies"))
    return [first, second] if preference < 0 else [second, first]


def _reply(value: Any, name: str, reader: MessageReader) -> str | list[Message]:
    """Messages may have been saved as text, and LLaMA-Factory gives one message without a list around it."""
    structure = parse_literal(value) if isinstance(value, str) and value.startswith(("[", "{")) else value
    items = [structure] if isinstance(structure, dict) else structure
    if _are_messages(items) or isinstance(value, list | dict):
        return reader.read(items, name)
    return as_text(value, name)


def _are_messages(items: Any) -> bool:
    keys = [set(item) if isinstance(item, dict) else set() for item in items] if isinstance(items, list) else []
    return bool(keys) and all({"role", "content"} <= own or {"from", "value"} <= own for own in keys)


def _split_conversations(row: Row, chosen: list[Message], rejected: list[Message]) -> None:
    """The turns that two conversations share are their prompt."""
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if not any(message["role"] == "user" for message in chosen[:shared]):
        row.warn("the two conversations differ before their first reply, so they have no prompt in common")
    given = as_messages(row.prompt, "user")
    texts = [message["content"] for message in chosen + rejected]
    if all(any(message["content"].strip() in text for text in texts) for message in given):
        given = []
    elif given[-1]["role"] == "user":
        raise UserError(
            "The two sides of the pair are whole conversations, and the row's prompt is in neither. "
            "Put it into them, or name its column in data.leave_out."
        )
    row.prompt = given + chosen[:shared]
    row.reply = chosen[shared:]
    row.rejected = rejected[shared:]


def _check_last_turn(row: Row, prompt: list[Message]) -> None:
    if not prompt:
        raise DropRow(Note("dropped, with no prompt"))
    if prompt[-1]["role"] != "assistant":
        return
    replies = [as_messages(reply, "assistant")[-1]["content"] for reply in (row.reply, row.rejected)]
    if prompt[-1]["content"] not in replies:
        raise UserError("The prompt ends with a turn of the assistant's, which the pair's replies would follow.")
    prompt.pop()
    row.note("the prompt's last turn is one of the two replies, and is left out")
