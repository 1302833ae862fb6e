"""Finds what a chat template leaves out of a conversation.

A short text such as `4` may be in the result by chance. So the template writes a probe: the same conversation with a
word of its own in each field. Rows of one structure share a probe. The row's own texts are then looked for as well,
as a template may treat a text by what it says.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from nemo_rl_lite.data.chat.special_tokens import restored
from nemo_rl_lite.data.chat.template import ChatTemplate, trial_tool
from nemo_rl_lite.data.chat.turns import INSTRUCTIONS, RESULTS, Turn
from nemo_rl_lite.data.formats.messages import REASONING_KEYS, reasoning_of
from nemo_rl_lite.data.row import Message, Row
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.replies.reasoning import END_THINK, THINK

_MOST_PROBES = 10_000
_AUDITED = {"role", "content", "tool_calls", "weight", *REASONING_KEYS}
_MUST_BE_SEEN = {"tools", "functions", "function_calls", "tool_responses", "images", "image", "audio", "video"}

type Part = Literal["content", "reasoning", "calls", "tools"]


class Omission(NamedTuple):
    part: Part
    turn: int


class OmissionChecker:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._known: dict[Any, list[Omission] | None] = {}

    def losses(self, turns: list[Turn], variables: dict[str, Any], for_generation: bool) -> list[Omission] | None:
        """None if the template fails on a conversation of this structure."""
        options = variables and {name: bool(value) if name == "tools" else value for name, value in variables.items()}
        structure = tuple(map(_structure, turns)), for_generation, repr(options)
        if structure not in self._known:
            if len(self._known) >= _MOST_PROBES:
                self._known.clear()
            self._known[structure] = self._probe(turns, variables, for_generation)
        return self._known[structure]

    def check_texts(self, turns: list[Turn], tools: list[Any], text: str, row: Row, excused: set[int]) -> None:
        """Of the turns that are `excused`, the reasoning may be missing."""
        for index, turn in enumerate(turns):
            message = turn.message
            if len(message) == 2 and message["content"].strip() in text:
                continue
            reasoning, answer = turn.split()
            texts = {"the text": answer, "the text beside the calls": turn.aside}
            if index not in excused:
                texts["the reasoning"] = f"{reasoning or ''} {reasoning_of(message)}"
            texts |= {
                f"{one!r:.40} in the tool calls": one for call in turn.calls for one in _texts_in(call["function"])
            }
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

        def word(part: Part, index: int) -> str:
            words[new := f"trial{len(words)}text"] = Omission(part, index)
            return new

        messages: list[Message] = []
        for index, turn in enumerate(turns):
            _, has_text, is_inline, keys, calls = _structure(turn)
            # Ids and names stay, as templates match results to calls by them.
            message = turn.message | {"content": word("content", index) if has_text else ""}
            if is_inline:
                message["content"] = f"{THINK}\n{word('reasoning', index)}\n{END_THINK}\n\n{message['content']}"
            if any(key in REASONING_KEYS for key in keys):
                message |= dict.fromkeys(set(keys).intersection(REASONING_KEYS), word("reasoning", index))
            if calls:
                functions = [call["function"] | {"arguments": {"word": word("calls", index)}} for call in turn.calls]
                message["tool_calls"] = [
                    call | {"function": one} for call, one in zip(turn.calls, functions, strict=True)
                ]
            messages.append(message)
        if variables.get("tools", self.template.tools):
            variables = variables | {"tools": [trial_tool(word("tools", 0))]}
        try:
            text = self.template.render(messages, for_generation, **variables)
        except UserError:
            return None
        written = set(re.findall(r"trial\d+text", text))
        return [loss for word, loss in words.items() if word not in written]

    def _check_other_fields(self, turn: Turn, text: str, row: Row) -> None:
        fields = {
            key: value for key, value in turn.message.items() if key not in _AUDITED and value not in ("", [], {})
        }
        for key, value in (*fields.items(), *(("id", call["id"]) for call in turn.calls if "id" in call)):
            if self.template.reads(key) and all(self._is_written(one, text) for one in _texts_in(value)):
                continue
            if key in _MUST_BE_SEEN:
                raise self.refusal(f"the {key!r} of message {turn.number}", key)
            row.note(f"the chat template does not write the {key!r} of {turn.role} messages")

    def _is_written(self, value: str, text: str) -> bool:
        value = restored(value).strip()
        if value in text:
            return True
        # It may be escaped or laid out anew, and lack a switch that the template acts on, such as /no_think.
        words = set(re.findall(r"\w+", value)) - set(re.findall(r"\w+", re.sub(r"\\[nrt]", " ", text)))
        return all(word in text or json.dumps(word)[1:-1] in text or self._is_switch(word) for word in words)

    def _is_switch(self, word: str) -> bool:
        return bool(re.search(rf"""["'][^"'{{}}\n]*\b{re.escape(word)}\b[^"'{{}}\n]*["']""", self.template.source))


def _structure(turn: Turn) -> tuple[str, bool, bool, tuple[str, ...], int]:
    """Its role, whether it has text, whether that begins with reasoning, its other fields, and how many calls."""
    message = turn.message
    if len(message) == 2 and message["role"] != "assistant":  # most are, and this is quick
        return message["role"], message["role"] not in INSTRUCTIONS or bool(message["content"].strip()), False, (), 0
    reasoning, answer = turn.split()
    keys = tuple(key for key, value in message.items() if str(value).strip()) if len(message) > 2 else ()
    has_text = bool(answer.strip()) or turn.role in ("user", *RESULTS)
    return turn.role, has_text, bool(reasoning and reasoning.strip()), keys, len(turn.calls)


def _texts_in(value: Any, only: tuple[str, ...] = ()) -> Iterator[str]:
    """At any depth; with `only`, those under these keys."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _texts_in(item, () if key in only and not isinstance(item, dict) else only)
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item, only)
    elif isinstance(value, str) and not only:
        yield value
