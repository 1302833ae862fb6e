"""Finds what a chat template leaves out of a conversation.

A short text such as `4` may be in the result by chance. So the template renders a probe: the same conversation with a
unique word in each field. Rows of one structure share a probe. The row's own texts are then looked for as well,
because a template may treat a text according to what it says.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from nemo_rl_lite.data.chat.special_tokens import unhide_tags
from nemo_rl_lite.data.chat.template import ChatTemplate, probe_tool
from nemo_rl_lite.data.chat.turns import SYSTEM_ROLES, TOOL_ROLES, Turn
from nemo_rl_lite.data.formats.messages import REASONING_KEYS, reasoning_of
from nemo_rl_lite.data.row import Message, Row
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.replies.reasoning import END_THINK, THINK

_MAX_CACHED_PROBES = 10_000
_PROBED_FIELDS = {"role", "content", "tool_calls", "weight", *REASONING_KEYS}
_MUST_BE_SEEN = {"tools", "functions", "function_calls", "tool_responses", "images", "image", "audio", "video"}

type MessagePart = Literal["content", "reasoning", "calls", "tools"]


class Omission(NamedTuple):
    """A part of a turn that the template does not render."""

    part: MessagePart
    turn: int


class OmissionChecker:
    """Checks conversations against one chat template."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._known: dict[Any, list[Omission] | None] = {}

    def omissions(self, turns: list[Turn], variables: dict[str, Any], for_generation: bool) -> list[Omission] | None:
        """Returns None if the template fails on a conversation of this structure."""
        options = variables
        if "tools" in variables:
            options = variables | {"tools": bool(variables["tools"])}
        key = tuple(map(_structure, turns)), for_generation, repr(options)
        if key not in self._known:
            if len(self._known) >= _MAX_CACHED_PROBES:
                self._known.clear()
            self._known[key] = self._probe(turns, variables, for_generation)
        return self._known[key]

    def check_texts(self, turns: list[Turn], tools: list[Any], text: str, row: Row, excused: set[int]) -> None:
        """Raises if a text of the row is missing from `text`. The turns in `excused` may lack their reasoning."""
        for index, turn in enumerate(turns):
            message = turn.message
            if len(message) == 2 and message["content"].strip() in text:
                continue
            reasoning, answer = turn.split()
            texts = {"the text": answer, "the text beside the calls": turn.preamble}
            if index not in excused:
                texts["the reasoning"] = f"{reasoning or ''} {reasoning_of(message)}"
            for call in turn.calls:
                for value in _texts_in(call["function"]):
                    texts[f"{value!r:.40} in the tool calls"] = value
            for part, value in texts.items():
                if not self._is_written(value, text):
                    raise self.refusal(f"{part} of message {turn.number}, or some of it")
            self._check_other_fields(turn, text, row)
        for tool in tools:
            function = tool.get("function", tool)
            if not self._is_written(str(function.get("name", "")), text):
                raise self.refusal(f"the tool {function.get('name')!r}", "tools")
            if not all(self._is_written(one, text) for one in _texts_in(function, only=("description", "enum"))):
                row.note("the chat template leaves out some of the tools' descriptions")

    def refusal(self, what: str, opt_out: str | None = None) -> UserError:
        other = f", or data.leave_out=[{opt_out}] to do without" if opt_out else ""
        return UserError(
            f"The chat template leaves out {what}. "
            f"The template is {self.template.name}. Set policy.tokenizer.chat_template to another{other}."
        )

    def _probe(self, turns: list[Turn], variables: dict[str, Any], for_generation: bool) -> list[Omission] | None:
        words: dict[str, Omission] = {}

        def new_word(part: MessagePart, index: int) -> str:
            word = f"trial{len(words)}text"
            words[word] = Omission(part, index)
            return word

        messages: list[Message] = []
        for index, turn in enumerate(turns):
            _, has_text, has_inline_reasoning, keys, call_count = _structure(turn)
            # Ids and names stay, as templates match results to calls by them.
            message: Message = turn.message | {"content": new_word("content", index) if has_text else ""}
            if has_inline_reasoning:
                message["content"] = f"{THINK}\n{new_word('reasoning', index)}\n{END_THINK}\n\n{message['content']}"
            if reasoning_keys := set(keys).intersection(REASONING_KEYS):
                message |= dict.fromkeys(reasoning_keys, new_word("reasoning", index))
            if call_count:
                message["tool_calls"] = []
                for call in turn.calls:
                    function = call["function"] | {"arguments": {"word": new_word("calls", index)}}
                    message["tool_calls"].append(call | {"function": function})
            messages.append(message)
        if variables.get("tools", self.template.tools):
            variables = variables | {"tools": [probe_tool(new_word("tools", 0))]}
        try:
            text = self.template.render(messages, for_generation, **variables)
        except UserError:
            return None
        written = set(re.findall(r"trial\d+text", text))
        return [omission for word, omission in words.items() if word not in written]

    def _check_other_fields(self, turn: Turn, text: str, row: Row) -> None:
        fields = [(key, value) for key, value in turn.message.items() if value not in ("", [], {})]
        fields += [("id", call["id"]) for call in turn.calls if "id" in call]
        for key, value in fields:
            if key in _PROBED_FIELDS:
                continue
            if self.template.reads(key) and all(self._is_written(one, text) for one in _texts_in(value)):
                continue
            if key in _MUST_BE_SEEN:
                raise self.refusal(f"the {key!r} of message {turn.number}", key)
            row.note(f"the chat template does not write the {key!r} of {turn.role} messages")

    def _is_written(self, value: str, text: str) -> bool:
        value = unhide_tags(value).strip()
        if value in text:
            return True
        # It may be escaped or laid out anew, and lack a switch that the template acts on, such as /no_think.
        words = set(re.findall(r"\w+", value)) - set(re.findall(r"\w+", re.sub(r"\\[nrt]", " ", text)))
        return all(word in text or json.dumps(word)[1:-1] in text or self._is_switch(word) for word in words)

    def _is_switch(self, word: str) -> bool:
        """Whether the word is in one of the template's string literals."""
        return bool(re.search(rf"""["'][^"'{{}}\n]*\b{re.escape(word)}\b[^"'{{}}\n]*["']""", self.template.source))


def _structure(turn: Turn) -> tuple[str, bool, bool, tuple[str, ...], int]:
    """Returns the role, whether there is text, whether that begins with reasoning, the fields, and the call count.

    It is a plain tuple because it is built for every turn of every row.
    """
    message = turn.message
    role = message["role"]
    if len(message) == 2 and role != "assistant":  # most are, and this is quick
        has_text = role not in SYSTEM_ROLES or bool(message["content"].strip())
        return role, has_text, False, (), 0
    reasoning, answer = turn.split()
    keys = tuple(key for key, value in message.items() if str(value).strip()) if len(message) > 2 else ()
    has_text = bool(answer.strip()) or role in ("user", *TOOL_ROLES)
    return role, has_text, bool(reasoning and reasoning.strip()), keys, len(turn.calls)


def _texts_in(value: Any, only: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields the strings at any depth, or with `only` those under these keys."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _texts_in(item, () if key in only and not isinstance(item, dict) else only)
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item, only)
    elif isinstance(value, str) and not only:
        yield value
