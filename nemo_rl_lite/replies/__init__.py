"""Splits what a model wrote into reasoning, answer and tool calls. Rewards, tools and logs all read it this way."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nemo_rl_lite.replies.calls import split_calls
from nemo_rl_lite.replies.channels import with_tags
from nemo_rl_lite.replies.reasoning import split_reasoning

MARKER = re.compile(r'think|channel|answer|tool|call|function|invoke|param|arg|DSML|<\|"\|>', re.IGNORECASE)
"""Matches the special tokens that give a reply its structure, which therefore stay in its text."""


@dataclass(frozen=True)
class Reply:
    """One turn of a model, in its parts."""

    reasoning: str | None
    answer: str
    """What is neither reasoning nor a call. Reasoning that never closes leaves none."""
    tool_calls: list[dict[str, Any]]
    """Each has a `name` and `arguments`."""


def parse(text: str, tools: Sequence[dict[str, Any]] = ()) -> Reply:
    """Splits a reply. The schemas of `tools` give arguments their types, in formats that write all values as text."""
    reasoning, rest = split_reasoning(with_tags(text))
    answer, calls = split_calls(rest, tools)
    return Reply(reasoning, answer.strip(), calls)
