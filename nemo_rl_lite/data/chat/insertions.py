"""Inserts into a rendered reply what its template left out, in the form in which the model itself would write it."""

import re
from typing import NamedTuple

from nemo_rl_lite.data.chat.special_tokens import unhide_tags
from nemo_rl_lite.data.chat.template import ChatTemplate
from nemo_rl_lite.data.chat.turns import Turn
from nemo_rl_lite.data.formats.messages import reasoning_of
from nemo_rl_lite.replies.reasoning import CLOSING, OPENING, TAGS, open_tag

_EMPTY_BLOCK = re.compile(rf"(?:(?:{OPENING.pattern})\s*)?(?:{CLOSING.pattern})\s*")
_NEAR = 40
"""Characters around a reply's start, within which its template puts an empty block."""
_NEXT_MESSAGE = "<|start|>assistant"


class Insertion(NamedTuple):
    """A conversation's text after reasoning has been inserted."""

    text: str
    start: int
    """Where the reply's trained text starts."""


def with_reasoning(template: ChatTemplate, text: str, start: int, turn: Turn) -> Insertion:
    """Inserts the turn's reasoning into the reply that begins at `start`."""
    inline, _ = turn.split()
    inline_is_dropped = bool(inline) and template.splits_on_tags
    given = reasoning_of(turn.message)
    parts = []
    if given and given.strip() not in (inline or ""):
        parts.append(given)
    if inline and inline_is_dropped:
        parts.append(inline)
    reasoning = unhide_tags("\n\n".join(parts) or given)
    if template.is_harmony:
        return Insertion(text[:start] + _harmony_message("analysis", reasoning.strip()) + text[start:], start)

    tag = template.reasoning_tag
    start, end = _span_to_replace(text, start, tag)
    prompt = template.generation_prompt
    prompted_opening = prompt[prompt.rindex(tag) :] if open_tag(prompt) == tag else ""
    opening = prompted_opening or (tag if tag.startswith("[") else f"{tag}\n")
    if inline_is_dropped:  # as the user laid it out
        block = opening + reasoning.lstrip() + TAGS[tag]
    else:
        gap = "\n" if opening.endswith("\n") else ""
        block = opening + reasoning.strip() + gap + TAGS[tag]
        if tag == "<think>":
            block += gap * 2
    return Insertion(text[:start] + block + text[end:], start + len(prompted_opening))


def _span_to_replace(text: str, start: int, tag: str) -> tuple[int, int]:
    """Returns the span of an empty reasoning block or a lone opening tag at a reply's start, or an empty span."""
    earliest = max(start - _NEAR, 0)
    for empty in _EMPTY_BLOCK.finditer(text, earliest, start + _NEAR):
        if not text[start : empty.start()].strip() and start <= empty.end():
            return empty.span()
    opened = text.rfind(tag, earliest, start)
    if opened >= 0 and not text[opened + len(tag) : start].strip():
        return opened, start
    return start, start


def with_preamble(template: ChatTemplate, text: str, start: int, end: int, preamble: str) -> str:
    """Text beside calls goes before them. Harmony calls it a preamble."""
    preamble = unhide_tags(preamble).strip()
    if not template.is_harmony:
        return text[:start] + preamble + text[start:]
    last = text.rfind(_NEXT_MESSAGE, start, end)
    if last >= 0:  # after the reasoning
        start = last + len(_NEXT_MESSAGE)
    return text[:start] + _harmony_message("commentary", preamble) + text[start:]


def _harmony_message(channel: str, text: str) -> str:
    return f"<|channel|>{channel}<|message|>{text}<|end|>{_NEXT_MESSAGE}"
