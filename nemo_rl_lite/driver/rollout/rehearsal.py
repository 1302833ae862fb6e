"""A dry run's call of the user's own rewards, on a completion that is made up."""

import numpy as np

from nemo_rl_lite.data.prepare import PreparedData
from nemo_rl_lite.driver.rollout.episode import Episode, reward_arguments
from nemo_rl_lite.driver.rollout.reward_pool import RewardPool, TrainerState
from nemo_rl_lite.driver.tracking.console import warn
from nemo_rl_lite.errors import RunError, UserError
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.types import Completion
from nemo_rl_lite.rewards import functions

TEXT = "The answer is 42."


def rehearse(plan: Plan, data: PreparedData, steps: int) -> None:
    settings = plan.settings
    own = [name for name in settings.env.rewards if name not in functions.BUILT_IN]
    if not settings.rollout or not own or not settings.env.score_in_dry_run:
        return
    tokens = data.tokenizer.backend.encode(TEXT, add_special_tokens=False).ids
    episode = Episode(data.train.prompt(0), group=0, seed=0)
    episode.add_turn(Completion(np.array(tokens), np.zeros(len(tokens), np.float32), stopped=True), TEXT)
    group = [episode] * settings.rollout.num_generations_per_prompt  # a reward may count on a whole one
    state = TrainerState(global_step=0, max_steps=steps, epoch=0.0, max_completion_length=plan.max_new_tokens)
    env = settings.env.model_copy(update={"rewards": own, "reward_weights": None, "num_workers": 1})
    try:
        with RewardPool(env, warn) as reward_pool:
            reward_pool.score([reward_arguments(group)], state)
    except RunError as error:
        raise UserError(
            f"{error}\nThat was for the first row and the made-up completion {TEXT!r}. "
            "To leave this check out, set env.score_in_dry_run=false."
        ) from None
