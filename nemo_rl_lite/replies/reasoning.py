"""The tags that models put around their reasoning."""

import re

THINK = "<think>"
END_THINK = "</think>"
TAGS = {
    THINK: END_THINK,
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",
}
OPENING = re.compile("|".join(map(re.escape, TAGS)))
CLOSING = re.compile("|".join(map(re.escape, TAGS.values())))


def split_reasoning(text: str) -> tuple[str | None, str]:
    """Returns the reasoning, if any, and the rest. The prompt may have opened it, and it may never close."""
    *closed, rest = CLOSING.split(text)
    rest, *unclosed = OPENING.split(rest)
    if not closed and not unclosed:
        return None, text
    return OPENING.sub("", "\n".join([*closed, *unclosed])).strip(), rest


def open_tag(text: str) -> str | None:
    """Returns the tag of reasoning that is still open where the text ends."""
    found = OPENING.search(CLOSING.split(text)[-1])
    return found and found.group()
