"""The grader of the DAPO paper, for prompts that ask for a last line such as `Answer: 42`.

It compares strings, after the normalisation that Minerva describes (Lewkowycz et al., 2022, appendix D).
"""

import re
from collections.abc import Sequence
from typing import Any

from nemo_rl_lite.rewards.references import accepted_answers
from nemo_rl_lite.rewards.text import Completion, text_of

SEARCHED_CHARACTERS = 300
_ANSWER_LINE = re.compile(r"answer\s*:\s*(.+)", re.IGNORECASE)
_UNITS = (
    r"square ways integers dollars mph inches hours km units \ldots sue points feet minutes digits cents degrees cm gm "
    r"pounds meters meals edges students childrentickets multiples"
)
_DECORATIONS = r'\text{s} \text{.} \text{}^2 \text{}^3 \text{} \mathrm{th} ^\circ ^{\circ} \; ,\! {,} " \dots'
_REPLACEMENTS = {  # in this order
    **{"an ": "", "a ": "", ".$": "$", r"\$": "", "\\ ": "", " ": "", "mbox": "text"},
    **{r",\text{and}": ",", r"\text{and}": ",", r"\text{m}": r"\text{}"},
    **dict.fromkeys([*_UNITS.split(), *_DECORATIONS.split()], ""),
}
_REWRITES = (
    (r"^[^$]*(\$[^$]*\$).*", r"\1"),  # the first formula
    *((rf"\\{command}\{{(.*?)\}}", r"\1") for command in ("text", "textbf", "overline")),
    (r"\\boxed\{(.*)\}", r"\1"),
    (r"frac([^{])(.)", r"frac{\1}{\2}"),
    (r"sqrt([^{])", r"sqrt{\1}"),
    (r"\$", ""),
)


def dapo_math_reward(completions: Sequence[Completion], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """Scores 1 if what follows the last `Answer:` near the completion's end is spelt like the answer."""
    scores: list[float | None] = []
    for completion, reference in zip(completions, answer, strict=True):
        accepted = {_normalized(str(right)) for right in accepted_answers(reference)}
        stated = _ANSWER_LINE.findall(text_of(completion)[-SEARCHED_CHARACTERS:])
        scores.append(float(bool(stated) and _normalized(stated[-1]) in accepted) if accepted else None)
    return scores


def _normalized(answer: str) -> str:
    answer = answer.rpartition("=")[2]
    for old, new in _REPLACEMENTS.items():
        answer = answer.replace(old, new)
    for pattern, replacement in _REWRITES:
        answer = re.sub(pattern, replacement, answer)
    without_commas = answer.replace(",", "")
    return without_commas if without_commas.isdigit() else answer.strip()
