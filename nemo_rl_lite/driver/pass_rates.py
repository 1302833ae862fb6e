"""From the samples of each prompt: pass@k, the majority's vote, and their confidence intervals."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

Z_95 = 1.959964


def pass_at(k: int, passed: Sequence[bool]) -> float:
    """The chance that k of these samples hold one that passes: the unbiased estimate of Chen et al. (2021)."""
    return 1 - math.comb(len(passed) - sum(passed), k) / math.comb(len(passed), k)


def majority(answers: Sequence[str], passed: Sequence[bool]) -> float:
    """Whether the commonest answer passes. A tie gives the mean, and an empty answer has no vote."""
    votes = Counter(filter(None, answers))
    top = max(votes.values(), default=0)
    winning = [ok for answer, ok in zip(answers, passed, strict=True) if answer and votes[answer] == top]
    return fmean(winning) if winning else 0.0


def with_interval(by_prompt: Sequence[float]) -> dict[str, float]:
    """Wilson's 95% interval over prompts. For shares between 0 and 1 it errs on the wide side."""
    mean = fmean(by_prompt)
    spread = Z_95**2 / len(by_prompt)
    centre = mean + spread / 2
    half_width = math.sqrt(spread * mean * (1 - mean) + spread**2 / 4)
    return {
        "value": mean,
        "low": max(0, (centre - half_width) / (1 + spread)),
        "high": min(1, (centre + half_width) / (1 + spread)),
    }
