"""Rewards and episodes without a model, or with one that says what a script gives it."""

from contextlib import contextmanager

import numpy as np

from nemo_rl_lite.data.prompt import Prompt
from nemo_rl_lite.driver.rollout.episode import Transcript
from nemo_rl_lite.driver.rollout.process_pool import ProcessPool
from nemo_rl_lite.driver.rollout.reward_caller import RewardCaller
from nemo_rl_lite.driver.rollout.scores import ScoredGroup, ScoreKeeper
from nemo_rl_lite.driver.rollout.tasks import all_of
from nemo_rl_lite.driver.rollout.turn_sampler import TurnSampler
from nemo_rl_lite.protocol.types import Completion
from tests.jobs import GRPO, ROOT
from tests.ranks import warm_user_code

ENVIRONMENTS = str(ROOT / "tests/user_environments.py")


@contextmanager
def scoring(config, warn):
    """Gives a function from groups, as the lists that rewards take, and a trainer state to their `Scores`."""
    keeper = ScoreKeeper(config, warn)
    with warm_user_code(), ProcessPool(config) as pool:
        caller = RewardCaller(pool)

        def score(groups, state):
            caller.start_batch()
            calls = pool.run(all_of([caller.score(group, state) for group in groups]))
            transcripts = [Transcript(Prompt(np.zeros(1), "", {}))] * len(groups[0]["completions"])
            return keeper.add_up([ScoredGroup(transcripts, own) for own in calls])

        yield score


def script_the_model(monkeypatch, say):
    """In every run from here on, each turn is `say(episode)`, which must end with a stop token."""

    async def sample(sampler, episode, max_new_tokens):
        tokenizer = sampler._policy.tokenizer
        said = np.array(tokenizer.backend.encode(say(episode), add_special_tokens=False).ids)
        assert said[-1] in sampler._policy.stops.token_ids
        completion = Completion(said, np.zeros(len(said), np.float32), stopped=True)
        [text] = sampler._detokenise([completion], [episode.tokens])
        return completion, text

    monkeypatch.setattr(TurnSampler, "sample", sample)
    monkeypatch.setattr(TurnSampler, "end", lambda *_: None)


def playing(environment, turns=3, **more):
    """Returns the settings for one step in a class of `user_environments.py`, with every sample logged."""
    settings = GRPO | {"env.rewards": None, "grpo.max_num_steps": 1, "logger.num_samples_per_step": 1000}
    chosen = f"{ENVIRONMENTS}:{environment}" if isinstance(environment, str) else environment
    return settings | {"env.environment": chosen, "grpo.max_rollout_turns": turns, "data.shuffle": False} | more
