"""Runs the user's own code on a made-up completion, so that a dry run finds its mistakes."""

import numpy as np

from nemo_rl_lite.config.scorer import RewardModelConfig
from nemo_rl_lite.data.prepare import PreparedData
from nemo_rl_lite.data.prompt import Prompt
from nemo_rl_lite.driver.rollout.episode import Episode
from nemo_rl_lite.driver.rollout.group_player import GroupPlayer
from nemo_rl_lite.driver.rollout.process_pool import ProcessPool
from nemo_rl_lite.driver.rollout.scores import ScoreKeeper
from nemo_rl_lite.driver.tracking.console import warn
from nemo_rl_lite.errors import RunError, UserError
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.types import Completion
from nemo_rl_lite.rewards import functions
from nemo_rl_lite.rewards.calls import TrainerState

COMPLETION = "The answer is 42."
SEARCHED_ROWS = 1000
"""Spread over the data, in search of a row for each environment."""


class _MadeUpTurns:
    """Stands in for the model, and always says the same."""

    def __init__(self, data: PreparedData) -> None:
        self._tokens = np.array(data.tokenizer.backend.encode(COMPLETION, add_special_tokens=False).ids)

    async def sample(self, episode: Episode, max_new_tokens: int) -> tuple[Completion, str]:
        return Completion(self._tokens, np.zeros(len(self._tokens), np.float32), stopped=True), COMPLETION

    def end(self, episode: Episode) -> None:
        pass


def try_user_code(plan: Plan, data: PreparedData, steps: int) -> None:
    """Plays and scores one group for each environment's first row, and raises `UserError` if that fails."""
    settings = plan.settings
    user_rewards = [name for name in settings.env.rewards if name not in functions.BUILT_IN]
    if not settings.rollout or not settings.env.score_in_dry_run or not (user_rewards or settings.env.environment):
        return
    group_size = settings.rollout.num_generations_per_prompt  # a reward may need a whole group
    state = TrainerState(global_step=0, max_steps=steps, epoch=0.0, max_completion_length=plan.max_new_tokens)
    changes = {"rewards": user_rewards, "reward_weights": None, "reward_model": RewardModelConfig(), "num_workers": 1}
    env = settings.env.model_copy(update=changes)
    with ProcessPool(env) as pool:
        player = GroupPlayer(plan, data.tokenizer, pool, max_turns=1)
        for prompt in _one_for_each_environment(data, len(env.environments)):
            group = [Episode(prompt, group=0, seed=seed) for seed in range(group_size)]
            try:
                ScoreKeeper(env, warn).add_up(pool.run(player.play([group], _MadeUpTurns(data), state)))
            except RunError as error:
                row = "the first row" if prompt.row in (0, None) else f"row {prompt.row} of {prompt.source}"
                raise UserError(
                    f"{error}\nThat was for {row} and the made-up completion {COMPLETION!r}. "
                    "To leave this check out, set env.score_in_dry_run=false."
                ) from None


def _one_for_each_environment(data: PreparedData, environments: int) -> list[Prompt]:
    found: dict[str | None, Prompt] = {}
    for row in np.linspace(0, len(data.train) - 1, min(len(data.train), SEARCHED_ROWS)).astype(int):
        prompt = data.train.prompt(row)
        found.setdefault(prompt.environment, prompt)
        if len(found) >= environments:
            break
    return list(found.values())
