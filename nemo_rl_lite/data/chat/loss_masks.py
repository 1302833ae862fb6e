"""Finds the assistant's turns in a conversation that was rendered once.

Templates rewrite earlier turns as a conversation grows, so the lengths of its prefixes cannot place a turn. Instead
it is rendered again with a numbered marker in each message, which must change nothing else. A turn starts where the
generation prompt after the marker before it ends, and runs through the end-of-turn token after its own marker.
"""

import re
from functools import cache
from typing import Any, NamedTuple

from nemo_rl_lite.data.chat.special_tokens import any_of
from nemo_rl_lite.data.chat.template import ChatTemplate, common_prefix
from nemo_rl_lite.data.row import Message
from nemo_rl_lite.errors import UserError

_MARKER = re.compile("\ufdd0(\\d+)\ufdd1")  # Unicode keeps these two out of all text, for uses like this
_FIRST_WORD = re.compile(r"\s*+[^\s>]*+[\s>]\s*+(?=\S)")


class _Anchor(NamedTuple):
    """The last marker before a reply: its message's index, and its position in the text."""

    message: int | None
    position: int


def trained_spans(
    template: ChatTemplate,
    messages: list[Message],
    trained: list[int],
    variables: dict[str, Any],
    for_generation: bool = False,
    gets_eos: bool = False,
) -> tuple[str, list[tuple[int, int]]]:
    """Returns the conversation's text, and where in it each of the `trained` messages starts and ends.

    If the conversation `gets_eos` at its end, the template need not end a reply.
    """
    text = template.render(messages, for_generation, **variables)
    marked = [_marked(message, index) for index, message in enumerate(messages)]
    places = _marker_positions(template.render(marked, for_generation, **variables), text)

    spans = []
    for index in trained:
        before = next((i for i in range(index - 1, -1, -1) if i in places), None)
        place = 0 if before is None else places[before]
        later = (i for i in range(index + 1, len(messages)) if i in places)
        # Some templates gather all system messages at the top.
        limit = next((places[i] for i in later if places[i] > place or messages[i]["role"] != "system"), len(text))
        lead_in = 0
        if before == index - 1 and messages[index - 1]["role"] == "user":
            lead_in = _plain_lead_in(template, text, place, marked[index - 1], messages[index])
        if lead_in:
            start = place + lead_in
        else:
            start = _start(template, text, marked, variables, index, _Anchor(before, place), places.get(index, limit))
        if gets_eos and not template.ends_of_turn and index in places:
            spans.append((start, places[index]))
        else:
            spans.append((start, _end(template, text, messages[index], start, places.get(index), limit)))
    return text, spans


def _marker_positions(marked_text: str, text: str) -> dict[int, int]:
    """Returns, by message index, where each marker would be in the unmarked `text`."""
    pieces = _MARKER.split(marked_text)
    between_markers = pieces[::2]
    if "".join(between_markers) != text:
        raise _refusal("what it writes around the messages depends on their exact text")
    positions = {}
    position = 0
    for piece, index in zip(between_markers, pieces[1::2], strict=False):
        position += len(piece)
        positions[int(index)] = position
    return positions


def _start(
    template: ChatTemplate,
    text: str,
    marked: list[Message],
    variables: dict[str, Any],
    index: int,
    previous: _Anchor,
    limit: int,
) -> int:
    """Returns where reply `index` starts, which is between the `previous` marker and `limit`."""
    before, place = previous
    start = place
    if context := _context(marked, index):
        assert before is not None
        start += _lead_in(text, place, template.render(context, True, **variables), marked[before], before)
    elif before is not None:  # a greeting, after a system message that may quote the header
        rest = _MARKER.split(marked[before]["content"])[-1].rstrip()
        start += len(common_prefix(rest, text[start : start + len(rest)]))
        place = start
    # Some generation prompts stop short of the header, and a greeting has none.
    header = template.reply_header
    if header.strip() and header not in text[place:start] and header in text[start:limit]:
        start = text.index(header, start) + len(header)
    elif not context:
        raise _refusal("it does not mark the start of a reply that comes before any user message")
    return start


def _refusal(reason: str) -> UserError:
    return UserError(f"The chat template cannot be masked: {reason}. Set policy.tokenizer.chat_template to another.")


def _marked(message: Message, index: int) -> Message:
    """TokenEscaper stay inside the white space that templates trim, and off the ends of prompts, which they test."""
    content = message["content"]
    role = message["role"]
    if role not in ("user", "tool", "ipython") and not content.strip():
        return message
    if role in ("tool", "ipython"):
        cut = len(content) - len(content.lstrip())
    elif role == "assistant":
        cut = len(content.rstrip())
    else:
        first_word = _FIRST_WORD.match(content)
        cut = first_word.end() if first_word else len(content.rstrip())
    return message | {"content": f"{content[:cut]}\ufdd0{index}\ufdd1{content[cut:]}"}


def _context(messages: list[Message], index: int) -> list[Message]:
    """Enough of what precedes a turn to get its generation prompt; all of it would take quadratic time."""
    question = next((i for i in range(index - 1, -1, -1) if messages[i]["role"] == "user"), None)
    if question is None:
        return []
    step = next((i for i in range(index - 1, question, -1) if messages[i]["role"] == "assistant"), question + 1)
    system = messages[:1] if messages[0]["role"] in ("system", "developer") else []
    return [*system, messages[question], *messages[step:index]]


def _plain_lead_in(template: ChatTemplate, text: str, place: int, question: Message, reply: Message) -> int:
    """As `_lead_in`, but with no rendering, where only the usual generation prompt lies between the two. Or else 0."""
    opening = reply["content"][:20]
    if not opening[:1].isalnum() or not template.prompts_with_its_header:
        return 0
    between = question["content"].rpartition("\ufdd1")[2] + template.generation_prompt
    return len(between) if text.startswith(between + opening, place) else 0


def _lead_in(text: str, place: int, prompt: str, message: Message, index: int) -> int:
    """How much of `text`, from a message's marker at `place`, is that message's rest and the generation prompt.

    A turn can lack the end of the prompt, such as the opening of reasoning that the template dropped.
    """
    marker = f"\ufdd0{index}\ufdd1"
    if marker not in prompt:
        raise _refusal("it leaves out the message before a reply when it prompts for that reply")
    rests = prompt.rpartition(marker)[2], message["content"].partition(marker)[2].rstrip()
    return max(len(common_prefix(rest, text[place : place + len(rest)])) for rest in rests)


def _end(template: ChatTemplate, text: str, message: Message, start: int, place: int | None, limit: int) -> int:
    """Returns where a reply ends: after the end-of-turn token between its marker at `place` and `limit`."""
    if not template.ends_of_turn:
        raise _refusal(
            "it writes no special token of this tokenizer after a reply, so the model could not learn to stop "
            "without data.add_eos=true"
        )
    calls = message.get("tool_calls", [])
    if place is None and not calls and message["content"].strip():
        raise _refusal("it leaves out a reply")
    if place is not None and not start <= place <= limit:
        raise _refusal("it does not write the messages in their order")
    pattern = _pattern(*(template.ends_of_call if calls else template.ends_of_turn))
    ends = [found.end() for found in pattern.finditer(text, place or start, limit)]
    if ends:
        return ends[-1] if calls or place is None else ends[0]
    if limit == len(text):  # only the next turn's opening would have ended it
        return limit
    raise _refusal("it writes no end-of-turn token after one of the replies")


@cache
def _pattern(*tokens: str) -> re.Pattern[str]:
    return re.compile(any_of(tokens))
