"""Group-relative advantages."""

import numpy as np

STD_EPSILON = 1e-4
LEAST_VARIANCE = 1e-8


def group_advantages(
    rewards: np.ndarray,
    *,
    normalize: bool,
    leave_one_out: bool,
    leave_one_out_std: bool = False,
    epsilon: float = STD_EPSILON,
) -> np.ndarray:
    """`rewards` has one row for each group. NaN means no score: it gets advantage 0 and moves no other sample's."""
    advantages = np.zeros(rewards.shape)
    for group, result in zip(rewards, advantages, strict=True):
        if not has_signal(group):
            continue
        scored = ~np.isnan(group)
        scores = group[scored]
        centred = scores - scores.mean()
        if leave_one_out:
            centred *= len(scores) / (len(scores) - 1)
        if normalize and leave_one_out_std:
            centred /= [_scale(np.delete(scores, index), epsilon) for index in range(len(scores))]
        elif normalize:
            centred /= _scale(scores, epsilon)
        result[scored] = centred
    return advantages


def whitened(advantages: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Returns advantages with mean 0 and variance 1 over all tokens. `tokens` is 0 for a sample that does not count."""
    if not tokens.any():
        return np.zeros(advantages.shape)
    centred = advantages - np.average(advantages, weights=tokens)
    variance = np.average(centred**2, weights=tokens)
    return np.where(tokens > 0, centred / np.sqrt(max(variance, LEAST_VARIANCE)), 0)


def has_signal(group: np.ndarray) -> bool:
    # Compared exactly, since the mean of equal floats may differ from them by a rounding error.
    return len(np.unique(group[~np.isnan(group)])) > 1


def overlong_penalty(lengths: np.ndarray, limit: int, buffer: float) -> np.ndarray:
    """DAPO's: 0 until `buffer` tokens before the limit, and from there evenly rising, to 1 at the limit."""
    return np.maximum((lengths - (limit - buffer)) / buffer, 0)


def _scale(scores: np.ndarray, epsilon: float) -> float:
    """Equal scores, such as the others of a lone success, give no scale."""
    return scores.std(ddof=1) + epsilon if has_signal(scores) else 1.0
