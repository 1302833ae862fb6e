"""Rewrites a conversation into an equivalent that the template renders in full. Others are left as they are."""

import json
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise, takewhile
from typing import Any

from nemo_rl_lite.data.chat.omissions import OmissionChecker
from nemo_rl_lite.data.chat.special_tokens import hide_tag
from nemo_rl_lite.data.chat.template import ChatTemplate
from nemo_rl_lite.data.chat.turns import SYSTEM_ROLES, TOOL_ROLES, Turn
from nemo_rl_lite.data.formats.messages import REASONING_KEYS, reasoning_of
from nemo_rl_lite.data.row import Row
from nemo_rl_lite.replies.reasoning import CLOSING, OPENING


def with_replies_adapted(template: ChatTemplate, turns: list[Turn], row: Row) -> list[Turn]:
    has_calls = False
    for turn in turns:
        if turn.role == "assistant":
            _hide_quoted_tags(template, turn, row)
            _move_reasoning_to_key(template, turn, row)
            has_calls = has_calls or bool(turn.calls)
    if not has_calls or not template.writes_calls:
        return turns
    if not template.closes_lone_calls and any(len(turn.calls) == 1 for turn in turns):
        row.note("a lone tool call is closed as the template closes several", new_in_v2=True)
    for turn in turns:
        # Harmony has one place for both, and its template fails on a turn that has the two.
        clashes = template.is_harmony and reasoning_of(turn.message)
        if turn.calls and turn.message["content"].strip() and (clashes or not template.writes_text_beside_calls):
            reasoning, turn.preamble = turn.split()
            turn.message = turn.message | {"content": ""}
            if reasoning:
                turn.message = {template.reasoning_key or "reasoning_content": reasoning} | turn.message
    return turns if template.writes_parallel_calls else _one_call_a_turn(turns, row)


def with_tools_shown(template: ChatTemplate, turns: list[Turn], variables: dict[str, Any], row: Row) -> list[Turn]:
    """DeepSeek's templates write calls, and leave it to the system prompt to tell of the tools."""
    tools = variables.get("tools", template.tools)
    if not tools or template.writes_tools or not template.writes_calls:
        return turns
    variables["tools"] = None
    row.note("the tools are listed in the system prompt", new_in_v2=True)
    listing = "\n".join(["You can call these tools:", *(json.dumps(tool, ensure_ascii=False) for tool in tools)])
    if turns[0].role not in SYSTEM_ROLES:
        return [Turn({"role": "system", "content": listing}, 1), *turns]
    return [_with_content(turns[0], turns[0].message["content"], listing), *turns[1:]]


def with_instructions_adapted(
    checker: OmissionChecker, turns: list[Turn], variables: dict[str, Any], for_generation: bool, row: Row
) -> list[Turn]:
    """Makes the smallest change after which every system and developer message is rendered."""

    def renders_in_full(candidate: list[Turn]) -> bool:
        follows_a_reply = any(one.is_trained and other.role in SYSTEM_ROLES for one, other in pairwise(candidate))
        if follows_a_reply and not checker.template.ends_a_reply_before_a_system_message:
            return False
        omissions = checker.omissions(candidate, variables, for_generation)
        if omissions is None:
            return False
        lost = [candidate[omission.turn] for omission in omissions if omission.part == "content"]
        return not any(turn.role in SYSTEM_ROLES for turn in lost)

    if not any(turn.role in SYSTEM_ROLES for turn in turns) or renders_in_full(turns):
        return turns
    candidate = turns
    applied = []
    for description, rewrite in _SYSTEM_REWRITES.items():
        rewritten = rewrite(candidate)
        if rewritten == candidate:
            continue
        candidate = rewritten
        applied.append(description)
        if renders_in_full(candidate):
            for text in applied:
                row.note(text, new_in_v2=True)
            return candidate
    return turns


def _hide_quoted_tags(template: ChatTemplate, turn: Turn, row: Row) -> None:
    """A template that splits a reply on its tags loses text unless they are one pair, at the start."""
    content = turn.message["content"]
    closing = CLOSING.search(content)
    if not closing or not template.splits_on_tags:
        return
    is_quoted = OPENING.search(content[: closing.start()].lstrip(), 1)
    start = 0 if is_quoted else closing.end()
    rest = content[start:]
    if is_quoted or CLOSING.search(rest):
        for pattern in (OPENING, CLOSING):
            rest = pattern.sub(lambda tag: hide_tag(tag.group()), rest)
    if rest != content[start:]:
        turn.message = turn.message | {"content": content[:start] + rest}
        row.note("further reasoning tags in a reply are kept where they are", new_in_v2=True)


def _move_reasoning_to_key(template: ChatTemplate, turn: Turn, row: Row) -> None:
    """Puts a reply's reasoning under the key that the template reads, from another key or from the reply's text."""
    message = turn.message
    reasoning = reasoning_of(message) if len(message) > 2 else ""
    inline, answer = turn.split()
    if not reasoning and inline is None:
        return
    key = template.reasoning_key
    if not key:
        return
    if inline is not None and (template.doubles_reasoning or (reasoning and template.splits_on_tags)):
        if inline.strip() not in reasoning:
            reasoning = "\n\n".join(filter(None, [reasoning, inline.strip()]))
        message = message | {"content": answer.lstrip("\n")}
    elif not reasoning or reasoning in map(message.get, template.reasoning_keys):
        return
    turn.message = {name: value for name, value in message.items() if name not in REASONING_KEYS} | {key: reasoning}
    row.note(f"reasoning is given to the chat template as {key!r}", new_in_v2=True)


def _one_call_a_turn(turns: list[Turn], row: Row) -> list[Turn]:
    """Each call is followed by its result. Calls with no results stay together, and are refused."""
    spread = []
    index = 0
    while index < len(turns):
        turn = turns[index]
        index += 1
        results = []
        if len(turn.calls) > 1:
            results = list(takewhile(lambda later: later.role in TOOL_ROLES, turns[index:]))
        if not results or len(results) != len(turn.calls):
            spread.append(turn)
            continue
        index += len(results)
        by_id = {result.message.get("tool_call_id"): result for result in results}
        if len(by_id) == len(results) and by_id.keys() == {call.get("id") for call in turn.calls}:
            results = [by_id[call.get("id")] for call in turn.calls]
        for call, result in zip(turn.calls, results, strict=True):
            spread += [replace(turn, message=turn.message | {"tool_calls": [call]}), result]
            turn = Turn({"role": "assistant", "content": ""}, turn.number, turn.is_trained)
        row.note("parallel tool calls are written one after another, each with its result", new_in_v2=True)
    return spread


def _with_content(turn: Turn, *texts: str) -> Turn:
    return replace(turn, message=turn.message | {"content": "\n\n".join(text for text in texts if text.strip())})


def _developer_as_system(turns: list[Turn]) -> list[Turn]:
    return [replace(one, message=one.message | {"role": "system"}) if one.role == "developer" else one for one in turns]


def _first_systems_joined(turns: list[Turn]) -> list[Turn]:
    first = list(takewhile(lambda turn: turn.role == "system", turns))
    if len(first) < 2:
        return turns
    return [_with_content(first[0], *(turn.message["content"] for turn in first)), *turns[len(first) :]]


def _systems_in_user_turns(turns: list[Turn], start: int = 0) -> list[Turn]:
    """Merges each system message from `start` on into the user's message after it, or else into the one before it."""
    merged = list(turns)
    for index in range(len(turns) - 1, start - 1, -1):
        if merged[index].role != "system":
            continue
        for first in (index, index - 1):
            pair = merged[max(first, 0) : first + 2]
            if user := next((turn for turn in pair if turn.role == "user"), None):
                merged[first : first + 2] = [_with_content(user, *(turn.message["content"] for turn in pair))]
                break
    return merged


_SYSTEM_REWRITES: dict[str, Callable[[list[Turn]], list[Turn]]] = {
    "a developer message is written as a system message": _developer_as_system,
    "the first system messages are joined": _first_systems_joined,
    "a later system message is written into the user's turn": lambda turns: _systems_in_user_turns(turns, 1),
    "the system message is written into the user's turn": _systems_in_user_turns,
}
