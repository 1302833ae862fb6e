"""Plays batches on the samplers that run apart. Several may be under way while the main thread trains."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import count

from nemo_rl_lite.data.prompt import Prompt
from nemo_rl_lite.data.tokenization.completions import CompletionReader
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.driver.rollout.episode import Episode
from nemo_rl_lite.driver.rollout.process_pool import ProcessPool
from nemo_rl_lite.driver.rollout.runner import RolloutRunner, Rollouts
from nemo_rl_lite.driver.rollout.scores import ScoredGroup
from nemo_rl_lite.driver.rollout.turn_sampler import News, TurnSampler
from nemo_rl_lite.driver.step_metrics import StepMetrics
from nemo_rl_lite.protocol.types import Completion, Request

_GROUP_NUMBERS = count()
"""A sampler holds groups of several batches at once, and knows them by these."""


class PooledTurns(TurnSampler):
    """Passes the requests of one batch of episodes to the pool, from the loop's thread."""

    def __init__(
        self, policy: Policy, reader: CompletionReader, pool: ProcessPool, episodes: int, is_urgent: bool
    ) -> None:
        super().__init__(policy, reader, pool)
        self.ended_episodes = 0
        self.all_sampled: Future[None] = Future()
        """Done once no episode will take another turn."""
        self._episodes = episodes
        self._is_urgent = is_urgent
        self._group_numbers: dict[int, int] = {}

    def note_all_sampled(self, *_: object) -> None:
        if not self.all_sampled.done():
            self.all_sampled.set_result(None)

    def _request(self, episode: Episode, max_new_tokens: int) -> Request:
        if episode.group not in self._group_numbers:
            self._group_numbers[episode.group] = next(_GROUP_NUMBERS)
        request = replace(super()._request(episode, max_new_tokens), group=self._group_numbers[episode.group])
        self._policy.generation.check([request])
        return request

    def _send(self, news: News) -> None:
        assert self._policy.samplers
        self._policy.samplers.submit(news.requests, self._deliver_on_loop, news.ended, self._is_urgent)
        self.ended_episodes += len(news.ended)
        if self.ended_episodes == self._episodes:
            self.note_all_sampled()

    def _deliver_on_loop(self, completions: dict[int, Completion]) -> None:
        self._pool.loop.call_soon_threadsafe(self._deliver, completions)


@dataclass(frozen=True, eq=False)
class Play:
    """A batch that has started."""

    groups: list[list[Episode]]
    turns: PooledTurns
    scored: Future[list[ScoredGroup]]
    split: str


class PooledRunner(RolloutRunner):
    """A `RolloutRunner` that can also start a batch, and come back for it later."""

    def __init__(self, policy: Policy, pool: ProcessPool) -> None:
        super().__init__(policy, pool)
        assert policy.samplers
        self.samplers = policy.samplers
        self._plays: set[Play] = set()

    def start(
        self, prompts: Sequence[Prompt], group_size: int, seed_key: Sequence[int], progress: dict[str, float]
    ) -> Play:
        """Starts a training batch. It takes what `run` takes."""
        return self._start(self._episodes(prompts, group_size, seed_key), progress, "train")

    def _play(
        self, groups: list[list[Episode]], progress: dict[str, float], metrics: StepMetrics, split: str
    ) -> Rollouts:
        with metrics.timed("weight_update"):
            self.samplers.update_weights()
        with metrics.timed("sampling"):
            return self.finish(self._start(groups, progress, split))

    def _start(self, groups: list[list[Episode]], progress: dict[str, float], split: str) -> Play:
        """A validation goes ahead of the training batches, since the trainers wait for it."""
        policy = self.policy
        if not self._plays:
            self.samplers.configure(self._distribution(split), policy.stops, starts_afresh=True)
        turns = PooledTurns(policy, self._groups.reader, self._pool, sum(map(len, groups)), split != "train")
        scored = turns.start(self._groups.play(groups, turns, self._trainer_state(progress)))
        scored.add_done_callback(turns.note_all_sampled)  # after an error, some never end
        play = Play(groups, turns, scored, split)
        self._plays.add(play)
        return play

    def finish(self, play: Play) -> Rollouts:
        """Waits for a batch's last episode and last reward."""
        scored = self.samplers.wait(play.scored)
        self._plays.remove(play)
        return self._rollouts(play.groups, scored, play.split)

    def close(self) -> None:
        """Ends the episodes that are under way, and waits until their environments are closed."""
        for play in self._plays:
            play.turns.cancel()
        for play in self._plays:
            play.turns.wait_until_ended()
        self._plays.clear()
