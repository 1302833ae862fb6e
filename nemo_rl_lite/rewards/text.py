"""Rewards that look at a completion's text alone."""

import json
import re
from collections.abc import Sequence
from typing import Any

from nemo_rl_lite.replies import Reply, parse
from nemo_rl_lite.replies.channels import with_tags
from nemo_rl_lite.replies.reasoning import CLOSING, OPENING
from nemo_rl_lite.rewards.references import accepted_answers

type Completion = str | list[dict[str, Any]]


def text_of(completion: Completion) -> str:
    """Returns a string as it is, and of messages the last of the model's turns."""
    if isinstance(completion, str):
        return completion
    return next(
        (turn.get("content") or "" for turn in reversed(completion) if turn.get("role") not in ("tool", "user")), ""
    )


def parse_completion(completion: Completion) -> Reply:
    """Returns the `reasoning`, `answer` and `tool_calls` of the model's last turn."""
    return parse(text_of(completion))


def exact_match_reward(completions: Sequence[Completion], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """Scores 1 if the reply, without its reasoning and the white space at its ends, is the answer."""
    scores: list[float | None] = []
    for completion, reference in zip(completions, answer, strict=True):
        reply = parse_completion(completion)
        accepted = accepted_answers(reference)
        # The whole of a list or an object is right too.
        matches = (_matches(reply, right) for right in (*accepted, reference))
        scores.append(float(any(matches)) if accepted else None)
    return scores


def format_reward(completions: Sequence[Completion], **_: Any) -> list[float]:
    """Scores 1 for one closed block of reasoning, and then an answer. The template may have opened the block."""
    return [float(_reasons_once(with_tags(text_of(completion)))) for completion in completions]


def length_reward(completion_ids: Sequence[Sequence[int]], trainer_state: Any, **_: Any) -> list[float]:
    """Scores from 0 down to -1 at the longest completion allowed."""
    return [-len(tokens) / trainer_state.max_completion_length for tokens in completion_ids]


def _matches(reply: Reply, right: Any) -> bool:
    wanted = parse(str(right))
    if (reply.answer, reply.tool_calls) == (wanted.answer, wanted.tool_calls):
        return bool(reply.answer or reply.tool_calls)
    if isinstance(right, bool):
        return reply.answer.casefold() == str(right).casefold()
    if isinstance(right, str):  # 007 is not 7, but pandas writes 4 as 4.0 to a CSV column that has a gap
        return bool(re.fullmatch(r"-?\d+\.0", wanted.answer)) and reply.answer == wanted.answer.removesuffix(".0")
    try:
        value = json.loads(reply.answer)
    except (ValueError, RecursionError):
        return False
    return value == right and not isinstance(value, bool)


def _reasons_once(text: str) -> bool:
    reasoning, *rest = CLOSING.split(text.lstrip())
    has_answer = len(rest) == 1 and bool(rest[0].strip()) and not OPENING.search(rest[0])
    return has_answer and not OPENING.search(reasoning, 1)
