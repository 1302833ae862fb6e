"""Converts messages of any dataset format, such as ShareGPT's or OpenAI's, to the form that chat templates take."""

import json
import re
from collections.abc import Collection
from typing import Any

from nemo_rl_lite.data.formats.columns import JsonFloat, as_flag, as_structure, as_text, normalize_name, without_nulls
from nemo_rl_lite.data.row import DropRow, Message, Row
from nemo_rl_lite.errors import UserError

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_TRAIN_FLAGS = ("weight", "loss", "loss_scale", "loss_mask", "step_loss_mask", "train", "training", "trainable")
_MASK_FLAGS = ("masked", "mask")
_TEXT_PARTS = ("text", "input_text", "output_text", *REASONING_KEYS)
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{(?=.*?["']role["']\s*:)(?=.*?["']content["']\s*:)""", re.DOTALL)
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")} | {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "function_call": "assistant",
}


def holds_messages(value: Any, may_be_text: bool) -> bool:
    if may_be_text and isinstance(value, str):
        return bool(_MESSAGES_AS_TEXT.match(value)) and value.endswith("]")
    return isinstance(value, list)


def reasoning_of(message: Message) -> str:
    """Returns the reasoning under any of its usual keys."""
    texts = (message[key] for key in REASONING_KEYS if isinstance(message.get(key), str) and message[key].strip())
    return "\n\n".join(dict.fromkeys(texts))


class MessageReader:
    """A reader for the messages of one row, to which it adds its notes."""

    def __init__(self, row: Row, file_type: str, leave_out: Collection[str]) -> None:
        self.row = row
        self.file_type = file_type
        self.leave_out = leave_out

    def read(self, value: Any, column: str) -> list[Message]:
        items = as_structure(value, list, f"The column {column!r}")
        if items and isinstance(items[0], str) and not items[0].lstrip().startswith("{"):
            raise UserError(
                f"The column {column!r} holds a list of texts, and not messages with roles: {items!r:.60}. "
                f"To take the first, give {column}.0 as input_key or output_key."
            )
        return [self._message(as_structure(item, dict, f"A message in {column!r}")) for item in items]

    def _message(self, given: dict[str, Any]) -> Message:
        fields = without_nulls(given) if self.file_type == "arrow" else given
        message = {normalize_name(key): value for key, value in fields.items() if value is not None}
        speaker = normalize_name(str(message.pop("role" if "role" in message else "from", None)))
        if speaker not in _ROLES:
            raise UserError(f"A message's role must be system, user, assistant or tool: {given!r:.100}.")
        role = _ROLES[speaker]
        content = message.pop("content" if "content" in message else "value", None)
        if speaker == "function_call":  # ShareGPT keeps the call in the text
            message["tool_calls"] = content if str(content).lstrip().startswith("[") else [content]
            content = None
        if call := message.pop("function_call", None):
            message["tool_calls"] = [call]
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [_tool_call(call, self.row) for call in as_structure(calls, list, "tool_calls")]
        elif content is None:
            content = message.pop("refusal", None)  # where OpenAI's API puts the text of one
        if content is None and not calls and not reasoning_of(message):
            if not {"content", "value"} & {normalize_name(key) for key in given}:
                raise UserError(f"A message has no content: {given!r:.100}.")
            if role in ("user", "assistant"):
                raise DropRow
        text = self._content(content, role, message)
        message = {"role": role, "content": text, **message}
        if len(message) > 2:
            self._leave_out(message)
            self._read_flags(message)
            for key in REASONING_KEYS:
                if isinstance(message.get(key), dict | list) and message[key]:
                    raise UserError(f"A message's {key!r} must be text, and is {message[key]!r:.60}.")
        return message

    def _content(self, content: Any, role: str, message: Message) -> str:
        """Returns the content as text. Parts of it that are reasoning move to the message's `reasoning_content`."""
        if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
            parts = [(part["type"], _text_of_part(part)) for part in content]
            if all(isinstance(text, str) and kind in _TEXT_PARTS for kind, text in parts):
                if thoughts := [text for kind, text in parts if kind in REASONING_KEYS]:
                    message["reasoning_content"] = "\n\n".join(filter(None, [reasoning_of(message), *thoughts]))
                return "".join(text for kind, text in parts if kind not in REASONING_KEYS)
            if role != "tool":
                raise UserError(f"Only text can be trained, and a message has {[kind for kind, _ in parts]}.")
        if role == "tool" and isinstance(content, dict | list):
            return json.dumps(content, ensure_ascii=False, default=str)
        note_number_spelling(content, self.row)
        return "" if content is None else as_text(content, "content")

    def _leave_out(self, message: Message) -> None:
        for name in self.leave_out:
            if name in ("role", "content"):
                continue
            keys = REASONING_KEYS if name == "reasoning" else (name,)
            removed = [message.pop(key) for key in keys if key in message]
            if name == "text_beside_calls" and "tool_calls" in message:
                removed = [message["content"].strip()]
                message["content"] = ""
            if any(removed):
                self.row.note(f"{name!r} is left out of messages (data.leave_out)", new_in_v2=True)

    def _read_flags(self, message: Message) -> None:
        """Reads the flags that say whether a turn is trained, and sets `weight` to 0 on a turn that is not."""
        for key in (*_TRAIN_FLAGS, *_MASK_FLAGS):
            if key not in message:
                continue
            value = message[key] if key == "weight" else message.pop(key)
            flag = as_flag(value)
            if flag is None or (key == "mask" and str(value).lower() not in ("true", "false")):
                raise UserError(
                    f"A turn has {key}={value!r:.40}. A turn is trained whole or not at all: give it weight 1 or 0, "
                    f"or set data.leave_out=[{key}]."
                )
            is_trained = not flag if key in _MASK_FLAGS else flag
            if message["role"] != "assistant" and is_trained:
                self.row.warn(f"only replies are trained, though a {message['role']} turn has {key}={value}")
            elif message["role"] == "assistant" and not is_trained:
                self.row.note(f"a turn with {key}={value} is not trained", new_in_v2=key != "weight" or value != 0)
                message["weight"] = 0


def note_number_spelling(value: Any, row: Row) -> None:
    if isinstance(value, JsonFloat) and value.spelling != str(value):
        row.note("a number is trained as it was written, such as 1.50", new_in_v2=True)


def _text_of_part(part: dict[str, Any]) -> Any:
    for key in (part["type"], "text", "content"):
        if key in part:
            return part[key]
    return None


def _tool_call(given: Any, row: Row) -> dict[str, Any]:
    call = as_structure(given, dict, "A tool call")
    function = as_structure(call.get("function") or call, dict, "A tool call's function")
    if not isinstance(function.get("name"), str):
        raise UserError(f"A tool call has no name: {given!r:.100}.")
    key = next(filter(function.get, ("arguments", "parameters", "args", "input")), "arguments")
    if key != "arguments":
        row.note(f"a call's {key!r} are written as its arguments", new_in_v2=True)
    arguments = as_structure(function.get(key) or {}, dict, "A tool call's arguments")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
