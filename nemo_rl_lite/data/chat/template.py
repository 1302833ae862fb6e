"""A chat template, and what rendering probe conversations shows about it. No template is known by name."""

import json
import re
from collections.abc import Collection
from datetime import datetime
from functools import cached_property
from itertools import product
from typing import Any

from nemo_rl_lite.data.chat.special_tokens import ESCAPE, any_of, unhide_tags
from nemo_rl_lite.data.formats.messages import REASONING_KEYS
from nemo_rl_lite.data.row import Message
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.replies.reasoning import END_THINK, OPENING, TAGS, THINK

# Words for the probes, which no template writes by itself.
_ASK = "trialasktext"
_REPLY = "trialreplytext"
_AGAIN = "trialagaintext"
_ARGUMENT = "trialvaluetext"
_RESULT = "trialresulttext"
_SECOND = "trialsecondtext"
_THOUGHT = "trialthoughttext"
_TOOL_NAME = "trialtooltext"
_ESCAPE_IN_JSON = ascii(ESCAPE)[1:-1]  # as `tojson` or `repr` may write it
_TAG_OR_WORD = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+")
_QUESTION = [{"role": "user", "content": _ASK}]
_EXCHANGE = [*_QUESTION, {"role": "assistant", "content": _REPLY}]
_FUNCTION = {"name": "look_up", "arguments": {"word": _ARGUMENT}}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION}],
}
_OTHER_CALL = {"id": "call00002", "type": "function", "function": _FUNCTION | {"arguments": {"word": _SECOND}}}
_TWO_CALLS = _CALL | {"tool_calls": [*_CALL["tool_calls"], _OTHER_CALL]}
_CALL_RESULT = {"role": "tool", "name": "look_up", "tool_call_id": "call00001", "content": _RESULT}


def probe_tool(name: str) -> dict[str, Any]:
    properties = {"word": {"type": "string", "description": "A word"}}
    parameters = {"type": "object", "properties": properties, "required": ["word"]}
    return {"type": "function", "function": {"name": name, "description": "Looks it up", "parameters": parameters}}


class ChatTemplate:
    """A Jinja chat template. Its properties are found by rendering probes, each when it is first needed."""

    def __init__(
        self,
        texts: dict[str, str],
        variables: dict[str, Any],
        added_tokens: Collection[str],
        stops: Collection[str],
        name: str = "the tokenizer's",
    ) -> None:
        """`texts` has the `default` template and maybe one for `tool_use`. `stops` are the model's own stop tokens."""
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render = render_jinja_template
        self._texts = texts
        self._stops = stops
        self.name = name
        self.source = "\n".join(texts.values())
        self.tools: list[dict[str, Any]] = variables.get("tools") or []
        """Those of every row that has none of its own."""
        self._unclosed_call: tuple[re.Pattern[str], str] | None = None
        # One clock, so that a row rendered twice at midnight has one date.
        self._variables = {"strftime_now": datetime.now().strftime, **variables}
        self._added = re.compile(any_of(added_tokens))
        # Templates differ in the types that they take. The first form whose text comes out is used.
        self._as_parts = False
        self._empty_as_null = False
        self._arguments_as_text = False
        self._choose_content_form()
        self._choose_call_form()
        self._unclosed_call = self._find_unclosed_call()

    def render(self, messages: list[Message], for_generation: bool = False, **variables: Any) -> str:
        text = self._texts["default"]
        if variables.get("tools", self.tools):
            text = self._texts.get("tool_use", text)
        if self._as_parts or self._empty_as_null or self._arguments_as_text:
            messages = [self._in_accepted_form(message) for message in messages]
        try:
            [rendered], _ = self._render(
                [messages], chat_template=text, add_generation_prompt=for_generation, **(self._variables | variables)
            )
        except Exception as error:  # a template is a program, and can raise anything
            line = f" (line {error.lineno})" if hasattr(error, "lineno") else ""
            raise UserError(f"The chat template failed{line}: {error}") from None
        if self._unclosed_call:
            pattern, closing = self._unclosed_call
            rendered = pattern.sub(lambda found: found.group() + closing, rendered)
        return unhide_tags(rendered.replace(_ESCAPE_IN_JSON, ESCAPE))

    @property
    def closes_lone_calls(self) -> bool:
        """Whether it closes a turn with one call. If not, `render` closes it as the template closes two."""
        return self._unclosed_call is None

    @cached_property
    def ends_a_reply_before_a_system_message(self) -> bool:
        """False if the opening of the user's turn is what ends a reply."""
        rest = [{"role": "system", "content": _SECOND}, {"role": "user", "content": _AGAIN}]
        between = self._after(_REPLY, [*_EXCHANGE, *rest]).partition(_SECOND)[0]
        return any(token in between for token in self.ends_of_turn)

    @cached_property
    def writes_calls(self) -> bool:
        return _ARGUMENT in self._probe([*_QUESTION, _CALL])

    @cached_property
    def writes_parallel_calls(self) -> bool:
        text = self._probe([*_QUESTION, _TWO_CALLS])
        return _ARGUMENT in text and _SECOND in text

    @cached_property
    def writes_text_beside_calls(self) -> bool:
        text = self._probe([*_QUESTION, _CALL | {"content": _REPLY}])
        return _ARGUMENT in text and _REPLY in text

    @cached_property
    def writes_tools(self) -> bool:
        return _TOOL_NAME in self._probe(_QUESTION, tools=[probe_tool(_TOOL_NAME)])

    @cached_property
    def reasoning_keys(self) -> list[str]:
        """The fields of a message from which it takes reasoning."""
        return [key for key in REASONING_KEYS if self._renders_field(key)]

    @property
    def reasoning_key(self) -> str | None:
        return next(iter(self.reasoning_keys), None)

    @cached_property
    def reasoning_tag(self) -> str:
        return next((tag for tag in TAGS if tag in self.source), THINK)

    @cached_property
    def is_harmony(self) -> bool:
        return "<|channel|>final<|message|>" in self._after(_ASK, _EXCHANGE)

    @cached_property
    def doubles_reasoning(self) -> bool:
        """Whether it puts an empty block of its own before reasoning that a reply's text holds."""
        reply = {"role": "assistant", "content": THINK + _THOUGHT + END_THINK + _REPLY}
        return self._after(_ASK, [*_QUESTION, reply]).count(END_THINK) > 1

    @cached_property
    def splits_on_tags(self) -> bool:
        """Whether it looks for reasoning in a reply's text."""
        content = THINK + _THOUGHT + END_THINK + _SECOND + END_THINK + _REPLY
        turn = {"role": "assistant", "content": content}
        return self._probe([*_QUESTION, turn, {"role": "user", "content": _AGAIN}, turn]).count(content) < 2

    @cached_property
    def markup(self) -> set[str]:
        """The added tokens with which it lays out a plain conversation."""
        text = self._probe([*_EXCHANGE, {"role": "user", "content": _AGAIN}], tools=None) + self.generation_prompt
        return set(self._added.findall(text))

    @cached_property
    def opens_calls_with_a_token(self) -> bool:
        """Whether calls begin with an added token, so that text can stand before them."""
        plain = self._after(_ASK, _EXCHANGE)
        _, called = self.probe_call
        return bool(self._added.match(called.removeprefix(common_prefix(plain, called)).lstrip()))

    @cached_property
    def probe_reply(self) -> tuple[str, str, str]:
        """Reasoning, an answer, and the reply in which the template writes them."""
        reply = _EXCHANGE[-1] | ({self.reasoning_key: _THOUGHT} if self.reasoning_key else {})
        return _THOUGHT, _REPLY, self._after(_ASK, [*_QUESTION, reply])

    def reads(self, name: str) -> bool:
        return bool(re.search(rf"\b{re.escape(name)}\b", self.source))

    @cached_property
    def ends_of_turn(self) -> list[str]:
        """The token that ends the last reply, then any other that ends an earlier one. Empty if there is none."""
        last = self._after(_REPLY, _EXCHANGE)
        earlier = self._after(_REPLY, [*_EXCHANGE, {"role": "user", "content": _AGAIN}]).partition(_AGAIN)[0]
        if shared := self._added.findall(common_prefix(last, earlier)):
            if stops := [token for token in shared if token in self._stops]:
                return stops[:1]
            always_prompts = self._after(_ASK, _QUESTION) == self.generation_prompt  # so the rest opens a turn
            return shared[:1] if always_prompts else shared[-1:]
        # Either the last reply has an end of its own, or the next turn's opening is all that ends a reply.
        return self._added.findall(last)[:1] + self._added.findall(earlier)[:1]

    @cached_property
    def ends_of_call(self) -> list[str]:
        """The tokens that can end a turn with tool calls."""
        last = self._after(_ARGUMENT, [*_QUESTION, _CALL])
        if any(token in last for token in self.ends_of_turn):
            return self.ends_of_turn
        if self._added.search(self._after(_REPLY, _EXCHANGE)):
            return self._added.findall(last)[-1:] + self.ends_of_turn
        before_result = self._after(_ARGUMENT, [*_QUESTION, _CALL, _CALL_RESULT]).removeprefix(last)
        return self._added.findall(before_result)[:1]

    @cached_property
    def generation_prompt(self) -> str:
        """What follows a user's message when the model is to reply."""
        return self.render(_QUESTION, True).rpartition(_ASK)[2]

    @cached_property
    def reply_header(self) -> str:
        """What opens a reply, without what closes the turn before it."""
        written = self._after(_ASK, [*_EXCHANGE, {"role": "user", "content": _AGAIN}])
        return common_prefix(self.generation_prompt, written).removeprefix(self._after(_ASK, _QUESTION))

    @cached_property
    def prompts_with_its_header(self) -> bool:
        """Whether the generation prompt ends with `reply_header`, and has no reasoning tag that a row might switch."""
        header = self.reply_header
        prompt = self.generation_prompt
        has_reasoning_tag = OPENING.search(prompt) or END_THINK in prompt
        return bool(header.strip()) and prompt.endswith(header) and not has_reasoning_tag

    @cached_property
    def probe_call(self) -> tuple[dict[str, Any], str]:
        """A tool call, and the reply in which the template writes it."""
        return _FUNCTION, self._after(_ASK, [*_QUESTION, _CALL])

    def after_calls(self, results: list[tuple[str, str]], **variables: Any) -> str:
        """What follows the end of a turn with tool calls, up to the next reply. A result is a tool's name and text."""
        ids = [f"call{index:05}" for index in range(len(results))]
        answers = [
            {"role": "tool", "name": name, "tool_call_id": identity, "content": text}
            for identity, (name, text) in zip(ids, results, strict=True)
        ]
        # Some templates take one call a turn, so only its id and name are those of the real calls.
        call = {"id": ids[0], "type": "function", "function": _FUNCTION | {"name": results[0][0]}}
        messages: list[Message] = [*_QUESTION, _CALL | {"tool_calls": [call]}, *answers]
        rest = self.render(messages, True, **variables).partition(_ARGUMENT)[2]
        end = re.search(any_of(self.ends_of_call), rest)
        if not end:
            raise UserError("The chat template does not write a tool call and then end the turn.")
        return rest[end.end() :]

    def after_reply(self, text: str, **variables: Any) -> str:
        """What follows a reply's own text if the user answers with `text`, up to the next reply."""
        return self.render([*_EXCHANGE, {"role": "user", "content": text}], True, **variables).partition(_REPLY)[2]

    def opening_marker_in(self, text: str) -> str | None:
        """The sign, if there is one, that a string has been through this template already."""
        first_token, first_words = self._opening
        if first_token and first_token in text:
            return first_token
        start = text.removeprefix(self._variables.get("bos_token", "")).lstrip()
        is_wrapped = start.startswith(first_words) and self.generation_prompt.strip() in text
        return first_words if first_words and is_wrapped else None

    @cached_property
    def _opening(self) -> tuple[str, str]:
        before = self.render(_QUESTION, True, bos_token="").partition(_ASK)[0].strip()
        return "".join(self._added.findall(before)[:1]), before.rpartition("\n")[2]

    def _choose_content_form(self) -> None:
        if _ASK in self._probe(_QUESTION):
            return
        self._as_parts = True
        if _ASK not in self._probe(_QUESTION):
            self._as_parts = False
            self.render(_QUESTION)  # its own error says more
            raise UserError("The chat template does not write the user's message.")

    def _choose_call_form(self) -> None:
        for empty_as_null, arguments_as_text in product((False, True), repeat=2):
            self._empty_as_null = empty_as_null
            self._arguments_as_text = arguments_as_text
            if _ARGUMENT in self._probe([*_QUESTION, _CALL]):
                return
        self._empty_as_null = False
        self._arguments_as_text = False

    def _find_unclosed_call(self) -> tuple[re.Pattern[str], str] | None:
        """Returns a pattern for the end of a lone call that is not closed, and the text that closes it.

        DeepSeek-V3's template writes what closes a turn's calls only after the second of them.
        """
        after_lone = self._after(_ARGUMENT, [*_QUESTION, _CALL])
        after_last = self._after(_SECOND, [*_QUESTION, _TWO_CALLS])
        closing = after_last.removeprefix(after_lone)
        between = self._after(_ARGUMENT, [*_QUESTION, _TWO_CALLS]).removeprefix(after_lone)
        lone_tokens = self._added.findall(after_lone)
        closing_tokens = self._added.findall(closing)
        between_tokens = self._added.findall(between)
        if not (after_last.startswith(after_lone) and lone_tokens and closing_tokens and between_tokens):
            return None
        continuation = any_of([closing_tokens[0], between_tokens[0]])
        return re.compile(rf"{re.escape(lone_tokens[-1])}(?!\s*(?:{continuation}))"), closing

    def _renders_field(self, key: str) -> bool:
        """Whether it renders this field of a plain reply, or of one with a call."""
        return any(_THOUGHT in self._probe([*_QUESTION, reply | {key: _THOUGHT}]) for reply in (_EXCHANGE[-1], _CALL))

    def _probe(self, messages: list[Message], **variables: Any) -> str:
        """Renders the messages, or returns nothing if the template does not take such a conversation."""
        try:
            return self.render(messages, **variables)
        except UserError:
            return ""

    def _after(self, word: str, messages: list[Message]) -> str:
        return self._probe(messages).partition(word)[2]

    def _in_accepted_form(self, message: Message) -> Message:
        message = dict(message)
        if self._arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
        if self._empty_as_null and "tool_calls" in message and not message["content"]:
            message["content"] = None
        elif self._as_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message


def common_prefix(one: str, other: str) -> str:
    """What two texts both begin with. Half of a tag or word is no match."""
    if other.startswith(one):
        return one
    length = next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))
    for piece in _TAG_OR_WORD.finditer(one, max(length - 64, 0), length + 64):
        if piece.start() < length < piece.end():
            return one[: piece.start()]
    return one[:length]


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
