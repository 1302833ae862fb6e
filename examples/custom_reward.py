"""A custom reward function, in TRL's convention. To train with it:

python train.py +recipe=quickstart 'env.rewards=[examples/custom_reward.py:right_and_brief]' output_dir=outputs/custom
"""

from typing import Any

from nemo_rl_lite.rewards import math_reward

PENALTY_PER_TOKEN = 0.01


def right_and_brief(
    completions: list[Any], completion_ids: list[list[int]], answer: list[str], **kwargs: Any
) -> list[float | None]:
    """Scores 1 for the right answer, minus a small penalty for each token.

    Each argument has one entry for each completion. `answer` is a column of the dataset.
    """
    math_scores = math_reward(completions=completions, answer=answer)
    rewards: list[float | None] = []
    for math_score, token_ids in zip(math_scores, completion_ids, strict=True):
        if math_score is None:  # the row has no reference answer, so this reward does not apply
            rewards.append(None)
        else:
            rewards.append(math_score - PENALTY_PER_TOKEN * len(token_ids))
    return rewards
