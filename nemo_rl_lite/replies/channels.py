"""Formats in which a reply is several messages, each on a channel, as gpt-oss's harmony is."""

import json
import re
from collections.abc import Iterator

from nemo_rl_lite.replies.reasoning import END_THINK, THINK

BODY = re.compile(r"<\|(?:message|content_(?:text|thinking|invoke_tool_json))\|>")
"""Ends a message's header."""
MARKER = re.compile(rf"{BODY.pattern}|<\|(?:start|end|eom|eot|return|call|constrain|message_model|end_message)\|>")
_END = re.compile(r"<\|(?:end|eom|eot|return|call|end_message)\|>|(?=<\|start\|>)")
_REASONING = re.compile(r"analysis|to=self\b|content_thinking")
_RECIPIENT = re.compile(r"to=(?!(?:self|user|commentary)\b)(?:functions\.)?([^\s<]+)")


def with_tags(text: str) -> str:
    """Returns the same reply as `<think>`, plain text and `<tool_call>`. Text in any other format stays as it is."""
    if not BODY.search(text) and "<|channel|>" not in text:
        return text
    messages = [message for message in _END.split(text) if message.strip()]
    has_ended = bool(_END.search(text.rpartition(messages[-1])[2]))
    reasoning = []
    said = []
    calls = []
    is_cut_off = False
    for header, body in _headers_and_bodies(messages):
        is_cut_off = False
        recipient = _RECIPIENT.search(header)
        if recipient:
            calls.append(_as_call(recipient[1], body))
        elif _REASONING.search(header):
            reasoning.append(body)
            is_cut_off = not has_ended
        else:
            said.append(body)
    # A later message of the same reply replaces a preamble, unless calls follow it.
    answer = "\n".join([*said, *calls] if calls else said[-1:])
    if not reasoning:
        return answer
    thought = "\n".join(reasoning)
    return THINK + thought if is_cut_off and not answer else THINK + thought + END_THINK + answer


def _headers_and_bodies(messages: list[str]) -> Iterator[tuple[str, str]]:
    for index, message in enumerate(messages):
        found = BODY.search(message)
        if found:
            yield message[: found.end()], message[found.end() :]
        elif index == 0 and len(messages) > 1:  # the prompt opened it
            yield "analysis", message


def _as_call(name: str, body: str) -> str:
    if not body.lstrip().startswith("{"):
        return body  # it names the function itself
    return f'<tool_call>{{"name": {json.dumps(name)}, "arguments": {body.strip()}}}</tool_call>'
