"""Says the same in a form that the template writes. A conversation that it writes whole is left as it is."""

import json
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise, takewhile
from typing import Any

from nemo_rl_lite.data.chat.omissions import OmissionChecker
from nemo_rl_lite.data.chat.special_tokens import hidden
from nemo_rl_lite.data.chat.template import ChatTemplate
from nemo_rl_lite.data.chat.turns import INSTRUCTIONS, RESULTS, Turn
from nemo_rl_lite.data.formats.messages import REASONING_KEYS, reasoning_of
from nemo_rl_lite.data.row import Row
from nemo_rl_lite.replies.reasoning import CLOSING, OPENING


def with_replies_adapted(template: ChatTemplate, turns: list[Turn], row: Row) -> list[Turn]:
    has_calls = False
    for turn in turns:
        if turn.role == "assistant":
            _hide_quoted_tags(template, turn, row)
            _name_reasoning(template, turn, row)
            has_calls = has_calls or bool(turn.calls)
    if not has_calls or not template.writes_calls:
        return turns
    if not template.closes_lone_calls and any(len(turn.calls) == 1 for turn in turns):
        row.note("a lone tool call is closed as the template closes several", is_new=True)
    for turn in turns:
        # Harmony has one place for both, and its template fails on a turn that has the two.
        clashes = template.is_harmony and reasoning_of(turn.message)
        if turn.calls and turn.message["content"].strip() and (clashes or not template.writes_text_beside_calls):
            reasoning, turn.aside = turn.split()
            thoughts = {template.reasoning_key or "reasoning_content": reasoning} if reasoning else {}
            turn.message = thoughts | turn.message | {"content": ""}
    return turns if template.writes_parallel_calls else _one_call_a_turn(turns, row)


def with_tools_shown(template: ChatTemplate, turns: list[Turn], variables: dict[str, Any], row: Row) -> list[Turn]:
    """DeepSeek's templates write calls, and leave it to the system prompt to tell of the tools."""
    tools = variables.get("tools", template.tools)
    if not tools or template.writes_tools or not template.writes_calls:
        return turns
    variables["tools"] = None
    row.note("the tools are listed in the system prompt", is_new=True)
    listing = "\n".join(["You can call these tools:", *(json.dumps(tool, ensure_ascii=False) for tool in tools)])
    if turns[0].role not in INSTRUCTIONS:
        return [Turn({"role": "system", "content": listing}, 1), *turns]
    return [_with_content(turns[0], turns[0].message["content"], listing), *turns[1:]]


def with_instructions_adapted(
    audit: OmissionChecker, turns: list[Turn], variables: dict[str, Any], for_generation: bool, row: Row
) -> list[Turn]:
    """The least change after which every system and developer message is written."""

    def is_whole(candidate: list[Turn]) -> bool:
        hides_an_end = any(one.is_trained and other.role in INSTRUCTIONS for one, other in pairwise(candidate))
        if hides_an_end and not audit.template.ends_a_reply_before_a_system_message:
            return False
        losses = audit.losses(candidate, variables, for_generation)
        lost = (candidate[loss.turn] for loss in losses or () if loss.part == "content")
        return losses is not None and not any(turn.role in INSTRUCTIONS for turn in lost)

    if not any(turn.role in INSTRUCTIONS for turn in turns) or is_whole(turns):
        return turns
    candidate, changes = turns, []
    for change, step in _STEPS.items():
        if (changed := step(candidate)) != candidate:
            candidate = changed
            changes.append(change)
            if is_whole(candidate):
                for change in changes:
                    row.note(change, is_new=True)
                return candidate
    return turns


def _hide_quoted_tags(template: ChatTemplate, turn: Turn, row: Row) -> None:
    """A template that splits a reply on its tags loses text unless they are one pair, at the start."""
    content = turn.message["content"]
    if not (closing := CLOSING.search(content)) or not template.splits_on_tags:
        return
    is_quoted = OPENING.search(content[: closing.start()].lstrip(), 1)
    start = 0 if is_quoted else closing.end()
    rest = content[start:]
    for pattern in (OPENING, CLOSING) if is_quoted or CLOSING.search(rest) else ():
        rest = pattern.sub(lambda tag: hidden(tag.group()), rest)
    if rest != content[start:]:
        turn.message = turn.message | {"content": content[:start] + rest}
        row.note("further reasoning tags in a reply are kept where they are", is_new=True)


def _name_reasoning(template: ChatTemplate, turn: Turn, row: Row) -> None:
    message = turn.message
    given = reasoning_of(message) if len(message) > 2 else ""
    inline, answer = turn.split()
    if not (given or inline is not None) or not (key := template.reasoning_key):
        return
    thought = (inline or "").strip()
    if inline is not None and (template.doubles_reasoning or (given and template.splits_on_tags)):
        given = given if thought in given else "\n\n".join(filter(None, [given, thought]))
        message = message | {"content": answer.lstrip("\n")}
    elif not given or given in map(message.get, template.reasoning_keys):
        return
    turn.message = {name: value for name, value in message.items() if name not in REASONING_KEYS} | {key: given}
    row.note(f"reasoning is given to the chat template as {key!r}", is_new=True)


def _one_call_a_turn(turns: list[Turn], row: Row) -> list[Turn]:
    """Each call is followed by its result. Calls with no results stay together, and are refused."""
    spread, index = [], 0
    while index < len(turns):
        turn, index = turns[index], index + 1
        results = list(takewhile(lambda later: later.role in RESULTS, turns[index:])) if len(turn.calls) > 1 else []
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
        row.note("parallel tool calls are written one after another, each with its result", is_new=True)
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
    """Each goes into the user's message that follows it, or else into the one that it follows."""
    folded = list(turns)
    for index in range(len(turns) - 1, start - 1, -1):
        if folded[index].role != "system":
            continue
        for first in (index, index - 1):
            pair = folded[max(first, 0) : first + 2]
            if user := next((turn for turn in pair if turn.role == "user"), None):
                folded[first : first + 2] = [_with_content(user, *(turn.message["content"] for turn in pair))]
                break
    return folded


_STEPS: dict[str, Callable[[list[Turn]], list[Turn]]] = {
    "a developer message is written as a system message": _developer_as_system,
    "the first system messages are joined": _first_systems_joined,
    "a later system message is written into the user's turn": lambda turns: _systems_in_user_turns(turns, 1),
    "the system message is written into the user's turn": _systems_in_user_turns,
}
