"""Calls the user's own rewards on a made-up completion, so that a dry run finds their mistakes."""

import numpy as np

from nemo_rl_lite.data.prepare import PreparedData
from nemo_rl_lite.driver.rollout.episode import Episode, reward_arguments
from nemo_rl_lite.driver.rollout.reward_pool import RewardPool, TrainerState
from nemo_rl_lite.driver.tracking.console import warn
from nemo_rl_lite.errors import RunError, UserError
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.types import Completion
from nemo_rl_lite.rewards import functions

COMPLETION = "The answer is 42."


def try_rewards(plan: Plan, data: PreparedData, steps: int) -> None:
    """Scores one group for the first row, and raises `UserError` if a reward fails on it."""
    settings = plan.settings
    user_rewards = [name for name in settings.env.rewards if name not in functions.BUILT_IN]
    if not settings.rollout or not user_rewards or not settings.env.score_in_dry_run:
        return
    tokens = data.tokenizer.backend.encode(COMPLETION, add_special_tokens=False).ids
    episode = Episode(data.train.prompt(0), group=0, seed=0)
    episode.add_turn(Completion(np.array(tokens), np.zeros(len(tokens), np.float32), stopped=True), COMPLETION)
    group = [episode] * settings.rollout.num_generations_per_prompt  # a reward may need a whole group
    state = TrainerState(global_step=0, max_steps=steps, epoch=0.0, max_completion_length=plan.max_new_tokens)
    env = settings.env.model_copy(update={"rewards": user_rewards, "reward_weights": None, "num_workers": 1})
    try:
        with RewardPool(env, warn) as reward_pool:
            reward_pool.score([reward_arguments(group)], state)
    except RunError as error:
        raise UserError(
            f"{error}\nThat was for the first row and the made-up completion {COMPLETION!r}. "
            "To leave this check out, set env.score_in_dry_run=false."
        ) from None
