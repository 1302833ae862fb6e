"""Writes into a rendered reply what its template left out, in the form in which the model itself would write it."""

import re
from typing import NamedTuple

from nemo_rl_lite.data.chat.special_tokens import restored
from nemo_rl_lite.data.chat.template import ChatTemplate
from nemo_rl_lite.data.chat.turns import Turn
from nemo_rl_lite.data.formats.messages import reasoning_of
from nemo_rl_lite.replies.reasoning import CLOSING, OPENING, TAGS, open_tag

_EMPTY_BLOCK = re.compile(rf"(?:(?:{OPENING.pattern})\s*)?(?:{CLOSING.pattern})\s*")
_NEAR = 40
"""Characters around a reply's start, within which its template puts an empty block."""
_NEXT_MESSAGE = "<|start|>assistant"


class Spliced(NamedTuple):
    text: str
    start: int
    """Where the reply's trained text starts."""


def with_reasoning(template: ChatTemplate, text: str, start: int, turn: Turn) -> Spliced:
    inline, _ = turn.split()
    given = reasoning_of(turn.message)
    parts = [given] if given and given.strip() not in (inline or "") else []
    reasoning = restored("\n\n".join([*parts, *([inline] if inline and template.splits_on_tags else [])]) or given)
    if template.is_harmony:
        return Spliced(text[:start] + _message("analysis", reasoning.strip()) + text[start:], start)
    tag, end = template.reasoning_tag, start
    for empty in _EMPTY_BLOCK.finditer(text, max(start - _NEAR, 0), start + _NEAR):
        if not text[start : empty.start()].strip() and start <= empty.end():
            start, end = empty.span()
            break
    else:
        if (opened := text.rfind(tag, max(start - _NEAR, 0), start)) >= 0 and not text[
            opened + len(tag) : start
        ].strip():
            start = opened
    prompted = template.generation_prompt
    filled = prompted[prompted.rindex(tag) :] if open_tag(prompted) == tag else ""
    opening = filled or (tag if tag.startswith("[") else f"{tag}\n")
    gap = "\n" if opening.endswith("\n") else ""
    if inline and template.splits_on_tags:  # as the user laid it out
        block = opening + reasoning.lstrip() + TAGS[tag]
    else:
        block = opening + reasoning.strip() + gap + TAGS[tag] + (gap * 2 if tag == "<think>" else "")
    return Spliced(text[:start] + block + text[end:], start + len(filled))


def with_aside(template: ChatTemplate, text: str, start: int, end: int, aside: str) -> str:
    """Text beside calls goes before them. Harmony calls it a preamble."""
    aside = restored(aside).strip()
    if not template.is_harmony:
        return text[:start] + aside + text[start:]
    if (last := text.rfind(_NEXT_MESSAGE, start, end)) >= 0:  # after the reasoning
        start = last + len(_NEXT_MESSAGE)
    return text[:start] + _message("commentary", aside) + text[start:]


def _message(channel: str, text: str) -> str:
    return f"<|channel|>{channel}<|message|>{text}<|end|>{_NEXT_MESSAGE}"
