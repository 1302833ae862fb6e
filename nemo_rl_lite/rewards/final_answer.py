"""Finds the final answer of a solution. It is always a whole expression, and never a part of one."""

import re
from typing import NamedTuple

# The grammar of an expression, from its smallest parts up. Possessive quantifiers keep matching fast on any text.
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
    r"\$\$(?P<display>[^$]++)\$\$"
    r"|\\\[(?P<brackets>(?:(?!\\\[).)+?)\\\]"
    r"|\\\((?P<parentheses>(?:(?!\\\().)+?)\\\)"
    r"|(?<!\\)\$(?P<dollars>(?:\\.|[^$\n\\])++)\$(?!\d)"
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
    """A mathematical expression: its span in the text, and its content without delimiters."""

    start: int
    end: int
    text: str


def final_answer(text: str) -> list[str]:
    """Returns one expression, or several for an answer such as `1 and 2`, or none if the text gives no answer."""
    boxed = last_boxes(text)
    if boxed is not None:
        return boxed
    tagged = re.findall(r"<answer>((?:(?!<answer>).)*?)</answer>", text, re.DOTALL)
    if tagged:
        text = tagged[-1]
    text = text.replace("{,}", ",").translate({0x2212: "-", 0x2013: "-", 0xA0: " ", 0x202F: " "})
    text = re.sub(r"<<[^<>]*>>|(?<![\d)])\*\*|\*\*(?![\d(])", "", text)  # GSM8K's notes, and bold type
    return _announced_answer(text) or _last_values(text) or _short_answer(text)


def last_boxes(text: str) -> list[str] | None:
    """Returns the last box's content, with that of the boxes listed before it, or None if there is no box."""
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
    found = []
    match = _EXPRESSION.search(text)
    while match:
        if match["dollars"] and is_prose(match["dollars"]):  # the dollars are money
            match = _BARE_ALONE.search(text, match.start())
            if not match:
                break
        content = "".join(match.groups("")) or match.group()
        found.append(_Expression(match.start(), match.end(), content.strip().rstrip(".,")))
        match = _EXPRESSION.search(text, match.end())
    return found


def _announced_answer(text: str) -> list[str]:
    """Returns what follows the last `The answer is`, `Answer:` or `####`, unless that only begins the working."""
    anchors = list(_ANCHOR.finditer(text))
    if not anchors:
        return []
    rest = text[anchors[-1].end() :]
    rest = rest[_HEDGE.match(rest).end() :]  # type: ignore[union-attr]
    found = _expressions(rest)
    starts_with_word = re.match(r"(?:[aI]|A(?! or| and)) [a-z]", rest)  # `a`, `A` or `I`, which is then no variable
    if not found or found[0].start or starts_with_word:
        first_line = rest.partition("\n")[0]
        return [] if _HAS_VALUE.search(first_line) else _short_answer(first_line)
    count = 1
    while count < len(found) and _are_listed(rest, found[count - 1], found[count]):
        count += 1
    after = rest[found[count - 1].end :]
    is_working = "=" in found[0].text and not _ASSIGNED.match(found[0].text)
    is_sentence = not anchors[-1]["verb"] and (re.match(r"(?: +[A-Za-z]+){4}", after) or "=" in after.split("\n")[0])
    if (is_working or is_sentence) and re.search(r"\d", after):
        return []
    return [expression.text for expression in found[:count]]


def _last_values(text: str) -> list[str]:
    """Returns the last expression that has a value, with those listed before it."""
    found = [expression for expression in _expressions(text) if _HAS_VALUE.search(expression.text)]
    if not found:
        return []
    first = len(found) - 1
    if not re.match(r" +\w", text[found[-1].end :]):  # as `In 2020, 18 people came` is no list
        while first > 0 and _are_listed(text, found[first - 1], found[first]):
            first -= 1
    return [expression.text for expression in found[first:]]


def _are_listed(text: str, left: _Expression, right: _Expression) -> bool:
    """Returns True for `1, 2` and `x = 1 or x = 2`, and False for steps of working and values of two variables."""
    both = (left.text, right.text)
    variables = {side.rpartition("=")[0].strip() for side in both}
    are_alike = len(variables) == 1 and all("=" not in side or _ASSIGNED.match(side) for side in both)
    continues_assignment = bool(_ASSIGNED.match(left.text)) and "=" not in right.text
    return (are_alike or continues_assignment) and bool(_SEPARATOR.fullmatch(text[left.end : right.start]))


def _short_answer(text: str) -> list[str]:
    """Returns the text itself if it is as short as `Yes`, `B` or `$n$`."""
    text = text.strip(" \n.$")
    return [text] if 0 < len(text.split()) <= 4 else []
