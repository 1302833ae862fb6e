"""Samples a batch's turns on the trainers' own workers.

The main thread keeps the workers, since it is the one that signals reach. It takes requests from a queue whenever a
replica comes back, and hands finished turns to the loop.
"""

import time
from collections.abc import Coroutine
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from nemo_rl_lite.data.tokenization.completions import CompletionReader
from nemo_rl_lite.driver.generation_session import RANKS_PER_BURST
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.driver.rollout.process_pool import ProcessPool
from nemo_rl_lite.driver.rollout.turn_sampler import News, TurnSampler
from nemo_rl_lite.planning.layout import ceil_div
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.types import SamplingParams

MAX_PAUSES_FOR_REWARDS = 8
MAX_CALLS_FOR_REWARDS = 512
QUIET_SECONDS = 0.005
MAX_GATHER_SECONDS = 0.05
"""Idle replicas wait this long for requests that follow closely on the first, which then share its passes."""


class ColocatedTurns(TurnSampler):
    """Holds the main thread until its batch has ended."""

    def __init__(self, policy: Policy, reader: CompletionReader, pool: ProcessPool, is_interactive: bool) -> None:
        """`is_interactive` says that requests may come while others decode."""
        super().__init__(policy, reader, pool)
        self.sampling_seconds = 0.0
        """For how long a replica has been at work."""
        self._is_interactive = is_interactive
        self._queue: SimpleQueue[News | None] = SimpleQueue()

    def serve[Result](self, episodes: Coroutine[Any, Any, Result], sampling: SamplingParams) -> Result:
        """Runs a coroutine that calls `sample`, and returns once it has ended and cleaned up, however it ends."""
        policy = self._policy
        bursts = _bursts_per_call(policy.plan, self._is_interactive)
        session = policy.generation.open_session(sampling, policy.stops, bursts)
        result = self.start(episodes)
        result.add_done_callback(lambda _: self._queue.put(None))
        is_sampling = False
        try:
            while not result.done():
                for news in self._take_news(waits=not is_sampling):
                    policy.generation.check(news.requests)
                    session.add(news.requests)
                    session.end(news.ended)
                started = time.perf_counter()
                is_sampling = session.start_replicas()
                if is_sampling:
                    self._pool.loop.call_soon_threadsafe(self._deliver, session.wait())
                    self.sampling_seconds += time.perf_counter() - started
        except BaseException:
            self.cancel()
            self.wait_until_ended()
            raise
        session.abandon()
        return result.result()

    def _send(self, news: News) -> None:
        self._queue.put(news)

    def _take_news(self, waits: bool) -> list[News]:
        taken = [self._queue.get()] if waits else []
        gathers_until = time.monotonic() + (MAX_GATHER_SECONDS if waits and self._is_interactive else 0)
        with suppress(Empty):
            while True:
                taken.append(self._queue.get(block=time.monotonic() < gathers_until, timeout=QUIET_SECONDS))
        return [news for news in taken if news]


def _bursts_per_call(plan: Plan, is_interactive: bool) -> int:
    """With one turn, replicas pause only so that finished groups are scored while the others decode."""
    ranks = plan.layout.world_size
    if is_interactive:
        return ceil_div(ranks, RANKS_PER_BURST)
    calls = min(MAX_PAUSES_FOR_REWARDS, MAX_CALLS_FOR_REWARDS // ranks)
    return ceil_div(plan.max_new_tokens, plan.decode_steps_per_sync * calls) if calls > 1 else 0
