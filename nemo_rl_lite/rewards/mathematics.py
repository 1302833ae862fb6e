"""The built-in `math` reward."""

import atexit
import logging
import math
import multiprocessing
import re
import threading
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from typing import Any

from nemo_rl_lite.replies import parse
from nemo_rl_lite.rewards.final_answer import final_answer, is_prose, last_boxes
from nemo_rl_lite.rewards.references import accepted_answers
from nemo_rl_lite.rewards.text import Completion, parse_completion

SECONDS = 3
"""The time for `math-verify` to parse one expression, and again to compare two."""

_HELPER_LOCK = threading.Lock()
_UNSIGNED = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(rf"(?P<minus>[-\u2212])?(?:\\?[$€£¥₹])?(?P<top>{_UNSIGNED})(?:/(?P<bottom>0*[1-9]\d*))?")
_LONGEST_NUMBER = 1000
_UNIT = re.compile(r"(?<=\d) ?(?:\\?%|°|\^\{?\\circ\}?)$")
_EQUALS = re.compile(r"(?<![<>!])=")
_AS_LATEX = {
    r"(?<![\w.])(\d+(?:\.\d+)?)[eE]\+?(-?\d+)\b": r"\1\\times 10^{\2}",
    r"(?<![\w.])(\d+) (\d+)/(\d+)": r"\1\\frac{\2}{\3}",
    r"(?:√|(?<![\\A-Za-z])sqrt)(?:\(([^()]*)\)|(\w+))": r"\\sqrt{\1\2}",
    r"π|(?<![\\A-Za-z])pi\b": r"\\pi ",
    r"(?:\*\*|\^)(-?\d+)": r"^{\1}",
    "²": "^{2}",
    "³": "^{3}",
    "\u00d7|·": r"\\times ",
    "÷": r"\\div ",
    "∞": r"\\infty ",
    "±": r"\\pm ",
    "≤": r"\\le ",
    "≥": r"\\ge ",
}


def math_reward(
    completions: Sequence[Completion],
    answer: Sequence[Any],
    log_metric: Callable[[str, float], None] | None = None,
    **_: Any,
) -> list[float | None]:
    """Scores 1 if the reply's final answer equals the answer.

    The answer may be a whole solution, which ends in `#### 18` or holds a box. An empty one gives no score.
    An expression that takes too long scores 0 and is counted in `math_timeouts`.
    """
    scores: list[float | None] = []
    timeouts = 0
    for completion, reference in zip(completions, answer, strict=True):
        given = final_answer(parse_completion(completion).answer)
        verdicts = [_is_right(_reference_answer(accepted), given) for accepted in accepted_answers(reference)]
        if None in verdicts:
            timeouts += 1
        scores.append(float(any(verdicts)) if verdicts else None)
    if log_metric:
        log_metric("math_timeouts", timeouts / max(1, len(scores)))
    elif timeouts:
        logging.getLogger(__name__).warning("%d math answers timed out, and score 0.", timeouts)
    return scores


def answer_of(completion: Completion) -> str:
    """Returns the final answer, with equal numbers spelt alike, or an empty string if there is none."""
    given = _values(final_answer(parse_completion(completion).answer))
    number = _number(given)
    return "".join(given.split()) if number is None else str(number)


def _reference_answer(reference: Any) -> str:
    """Returns the final answer in a dataset's value, which may be a whole solution."""
    if isinstance(reference, float) and math.isfinite(reference):
        return str(Fraction(str(reference)))  # 1e-05 is not LaTeX
    text = parse(str(reference)).answer
    boxes = last_boxes(text)
    if boxes:
        return ", ".join(boxes)
    text = text.rpartition("####")[2].strip()
    is_solution = is_prose(text) or text.count("$") > 2 or re.search(r"(?i)answer|\\[(\[]", text)
    found = _values(final_answer(text)) if is_solution else ""
    return found or text.rstrip(".")


def _values(expressions: list[str]) -> str:
    """Joins the expressions' values. That of `9 * 2 = 18` and of `x = 18` is 18."""
    return ", ".join(text if _names_several(text) else _value(text) for text in expressions)


def _value(expression: str) -> str:
    return _EQUALS.split(expression)[-1].strip()


def _names_several(expression: str) -> bool:
    return bool(re.search(r"=.*(?:,(?!\d{3})|\\text|\bor\b).*=", expression))


def _number(text: str) -> Fraction | None:
    if len(text) > _LONGEST_NUMBER:
        return None
    match = _NUMBER.fullmatch(text.replace("{,}", ","))
    if not match:
        return None
    value = Fraction(match["top"].replace(",", "")) / int(match["bottom"] or 1)
    return -value if match["minus"] else value


def _as_words(text: str) -> str | None:
    words = re.sub(r"\\(?:text\w*|mathrm|mbox)|[{}().$]", "", text).strip()
    return words.casefold() if re.fullmatch(r"[^\W\d_]+(?: [^\W\d_]+)*", words) else None


def _is_right(reference: str, expressions: list[str]) -> bool | None:
    """Returns whether the expressions equal the reference, or None on a time-out."""
    given = ", ".join(expressions) if "=" in reference else _values(expressions)
    if not given or given == reference:
        return bool(given)
    reference_words = _as_words(reference)
    given_words = _as_words(given)
    # As products of letters, `listen` would equal `silent`.
    if reference_words and given_words and (reference_words == given_words or len(reference_words) > 3):
        return reference_words == given_words
    without_unit = _number(_UNIT.sub("", reference))
    if without_unit is not None and without_unit == _number(_UNIT.sub("", given)):
        return True
    return _equal(reference, given)


def _equal(reference: str, given: str) -> bool | None:
    reference_number = _number(reference)
    given_number = _number(given)
    # Plain numbers need no SymPy, unless one may be the other rounded, as 0.333333 is 1/3.
    if reference_number is not None and given_number is not None:
        if reference_number == given_number:
            return True
        if "/" not in reference + given:
            return False
    if threading.current_thread() is threading.main_thread():
        return _verify(reference, given)
    with _HELPER_LOCK:  # its time-out is a signal, which only a main thread gets
        try:
            return _helper_process().apply_async(_verify, (reference, given)).get(10 * SECONDS)
        except multiprocessing.TimeoutError:
            _helper_process().terminate()
            _helper_process.cache_clear()
            return None


def _boxed(text: str) -> str:
    for pattern, latex in _AS_LATEX.items():
        text = re.sub(pattern, latex, text)
    return f"\\boxed{{{text.strip('$')}}}"


def _verify(reference: str, given: str) -> bool | None:
    import math_verify
    import sympy
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    @timeout(SECONDS)
    def differ_as_rationals(left: Any, right: Any) -> bool:
        # It compares to 15 digits, and so takes any two tiny fractions for equal.
        both = all(isinstance(x, sympy.Expr) and x.is_number for x in (left, right))
        return both and all(x.doit().is_Rational for x in (left, right)) and left.doit() != right.doit()

    try:
        parsed = [
            math_verify.parse(_boxed(text), parsing_timeout=SECONDS, raise_on_error=True) for text in (reference, given)
        ]
        equal = math_verify.verify(parsed[0], parsed[1], timeout_seconds=SECONDS, raise_on_error=True)
        return equal and not differ_as_rationals(parsed[0][0], parsed[1][0])
    except TimeoutException:
        return None
    except Exception:  # SymPy raises anything on a malformed answer, which is simply wrong
        return False


@cache
def _helper_process() -> Any:
    pool = multiprocessing.get_context("spawn").Pool(1)
    atexit.register(pool.terminate)
    return pool
