"""Group-relative advantages."""

import numpy as np

STD_EPSILON = 1e-4


def group_advantages(rewards: np.ndarray, *, normalize: bool, leave_one_out: bool) -> np.ndarray:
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
        # The whole group's deviation: that of the others alone is 0 for a lone success.
        result[scored] = centred / (scores.std(ddof=1) + STD_EPSILON) if normalize else centred
    return advantages


def has_signal(group: np.ndarray) -> bool:
    # Compared exactly, since the mean of equal floats may differ from them by a rounding error.
    return len(np.unique(group[~np.isnan(group)])) > 1


def overlong_penalty(lengths: np.ndarray, limit: int, buffer: float) -> np.ndarray:
    """DAPO's: 0 until `buffer` tokens before the limit, and from there evenly up to 1."""
    return np.clip((lengths - (limit - buffer)) / buffer, 0, 1)
