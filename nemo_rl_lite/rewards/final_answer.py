"""Finds the final answer of a solution. It is always a whole expression, and never a part of one."""

import re
from typing import NamedTuple

_BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d++)(?:\.\d++)?(?:[eE][-+]?\d++)?|(?<![\w.])\.\d++"
_NAME = r"(?<![A-Za-z])(?:sqrt|pi|sin|cos|tan|log|ln|exp|[A-Za-z])(?![A-Za-z]|['\u2019][a-z])"
_COMMAND = rf"\\(?!(?:text|mathrm|mbox|q?quad|end|begin|approx)\b)[A-Za-z]++(?:\[\d+\])?(?:{_BRACES})*+"
_INSIDE = rf"(?:[-+*/^=.,\d √π∞]|{_COMMAND}|{_BRACES}|{_NAME})"
_BRACKETS = rf"(?:[(\[]|\\\{{)(?:{_INSIDE}|\({_INSIDE}*+\))++(?:[)\]]|\\\}})"
_FACTOR = rf"(?:\d++ \d++/\d++|(?:\\?[$€£¥₹])?(?:{_DIGITS})|{_COMMAND}|{_NAME}|{_BRACKETS}|[√π∞])"
_TERM = rf"{_FACTOR}(?:{_FACTOR}| (?=[\\√π]|sqrt|pi\b){_FACTOR}|[_^]{_BRACES}|\\?%|[°²³])*+"
_OPERATOR = r"(?: ?(?:\*\*|[<>]=|[-+*/^=<>\u00d7\u00f7·±≤≥]) ?|:)"
# A hyphen after a word or a number is no sign.
_BARE = rf"(?:(?<![\w)-])[-±])?{_TERM}(?:(?:{_OPERATOR}|(?<=\\times|.\\cdot) )-?{_TERM})*+"
_DELIMITED = (
    r"\$\$(?P<a>[^$]++)\$\$|\\\[(?P<b>(?:(?!\\\[).)+?)\\\]|\\\((?P<c>(?:(?!\\\().)+?)\\\)"
    r"|(?<!\\)\$(?P<d>(?:\\.|[^$\n\\])++)\$(?!\d)"
)
_EXPRESSION = re.compile(f"{_DELIMITED}|{_BARE}", re.DOTALL)
_BARE_ALONE = re.compile(_BARE)
_PROSE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2,} +[A-Za-z]{2,}\b|\b(?:and|or|to|for|per|each)\b")
_TEXT = re.compile(r"\\(?:text\w*|mathrm|mbox)\{[^{}]*\}")
_HAS_VALUE = re.compile(r"[\d\\π∞]")
_SEPARATOR = re.compile(r"[ $]*(?:\\[)\]])?\s*(?:,|,? ?(?:and|or)\b|\\text\{ ?(?:and|or) ?\})[ $]*(?:\\[(\[])?[ $]*")
_ANCHOR = re.compile(
    r"answer(?: to \w+ \w+)?(?P<verb> is| would be)\b:?|answer ?[:=]|final answer\n|^#### (?![^\n]*[A-Za-z]{2})",
    re.IGNORECASE | re.MULTILINE,
)
_HEDGE = re.compile(r"(?:\s|[*_`]|about\b|approximately\b|therefore\b|option\b)*", re.IGNORECASE)
_ASSIGNED = re.compile(r"\s*[A-Za-z](?:_\{?\w\}?)?\s*=")


class _Expression(NamedTuple):
    start: int
    end: int
    text: str


def final_answer(text: str) -> list[str]:
    """One expression, or several for an answer such as `1 and 2`. Empty if the text gives no answer."""
    if (boxed := last_boxes(text)) is not None:
        return boxed
    if tagged := re.findall(r"<answer>((?:(?!<answer>).)*?)</answer>", text, re.DOTALL):
        text = tagged[-1]
    text = text.replace("{,}", ",").translate({0x2212: "-", 0x2013: "-", 0xA0: " ", 0x202F: " "})
    text = re.sub(r"<<[^<>]*>>|(?<![\d)])\*\*|\*\*(?![\d(])", "", text)  # GSM8K's notes, and bold type
    return _announced(text) or _last(text) or _words(text)


def last_boxes(text: str) -> list[str] | None:
    """The last box, with those that are listed before it. None if there is no box."""
    boxes: list[str] = []
    next_start = None
    for opening in reversed(list(re.finditer(r"\\(?:boxed|fbox)(?:\s*\{| +(?P<bare>[^\s$]+))", text))):
        end = opening.end() if opening["bare"] else _closing_brace(text, opening.end())
        if end is None:
            return boxes  # cut off inside its box
        if next_start and not _SEPARATOR.fullmatch(re.sub(r"[A-Za-z] ?= ?$", "", text[end:next_start])):
            break
        boxes.insert(0, opening["bare"].rstrip(".") if opening["bare"] else text[opening.end() : end - 1].strip())
        next_start = opening.start()
    return list(dict.fromkeys(boxes)) or None


def is_prose(text: str) -> bool:
    return bool(_PROSE.search(_TEXT.sub("", text)))


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace.group(), 0)
        if not depth:
            return brace.end()
    return None


def _expressions(text: str) -> list[_Expression]:
    found, position = [], 0
    while match := _EXPRESSION.search(text, position):
        if match["d"] and is_prose(match["d"]):  # the dollars are money
            if not (match := _BARE_ALONE.search(text, match.start())):
                break
            inner = None
        else:
            inner = "".join(match.groups(""))
        found.append(_Expression(*match.span(), (inner or match.group()).strip().rstrip(".,")))
        position = match.end()
    return found


def _announced(text: str) -> list[str]:
    """What follows the last `The answer is`, `Answer:` or `####`, unless that only begins the working."""
    if not (anchors := list(_ANCHOR.finditer(text))):
        return []
    rest = text[anchors[-1].end() :]
    rest = rest[_HEDGE.match(rest).end() :]  # type: ignore[union-attr]
    found = _expressions(rest)
    if not found or found[0].start or re.match(r"(?:[aI]|A(?! or| and)) [a-z]", rest):
        return [] if _HAS_VALUE.search(rest.partition("\n")[0]) else _words(rest.partition("\n")[0])
    count = 1
    while count < len(found) and _are_listed(rest, found[count - 1], found[count]):
        count += 1
    after = rest[found[count - 1].end :]
    is_working = "=" in found[0].text and not _ASSIGNED.match(found[0].text)
    is_sentence = not anchors[-1]["verb"] and (re.match(r"(?: +[A-Za-z]+){4}", after) or "=" in after.split("\n")[0])
    if (is_working or is_sentence) and re.search(r"\d", after):
        return []
    return [one.text for one in found[:count]]


def _last(text: str) -> list[str]:
    found = [one for one in _expressions(text) if _HAS_VALUE.search(one.text)]
    listed = found[-1:]
    if listed and not re.match(r" +\w", text[listed[0].end :]):  # as `In 2020, 18 people came` is no list
        while len(listed) < len(found) and _are_listed(text, found[-len(listed) - 1], listed[0]):
            listed.insert(0, found[-len(listed) - 1])
    return [one.text for one in listed]


def _are_listed(text: str, one: _Expression, other: _Expression) -> bool:
    """As in `1, 2` and `x = 1 or x = 2`. Steps of working, and values of two variables, are not."""
    names = {side.text.rpartition("=")[0].strip() for side in (one, other)}
    is_alike = len(names) == 1 and all("=" not in side.text or _ASSIGNED.match(side.text) for side in (one, other))
    is_alike |= bool(_ASSIGNED.match(one.text)) and "=" not in other.text
    return is_alike and bool(_SEPARATOR.fullmatch(text[one.end : other.start]))


def _words(text: str) -> list[str]:
    """An answer such as `Yes`, `B` or `$n$`."""
    text = text.strip(" \n.$")
    return [text] if 0 < len(text.split()) <= 4 else []
