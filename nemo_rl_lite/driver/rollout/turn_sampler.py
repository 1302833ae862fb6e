"""Lets episodes, which are coroutines on the pool's loop, await their turns from the replicas.

The main thread keeps the workers, since it is the one that signals reach. It takes requests from a queue whenever a
replica comes back, and hands finished turns to the loop.
"""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from nemo_rl_lite.data.tokenization.completions import CompletionReader
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.driver.rollout.episode import Episode
from nemo_rl_lite.driver.rollout.process_pool import ProcessPool
from nemo_rl_lite.planning.layout import ceil_div
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.types import Completion, Request

DETOKENISE_AT_ONCE = 256
"""The tokenizer takes Python lists, which are ten times as large as the arrays."""
RANKS_PER_BURST = 32
"""Each pause costs the driver a call to every rank, so more ranks pause less often."""
MAX_PAUSES_FOR_REWARDS = 8
MAX_CALLS_FOR_REWARDS = 512
QUIET_SECONDS = 0.005
MAX_GATHER_SECONDS = 0.05
"""Idle replicas wait this long for requests that follow closely on the first, which then share its passes."""


@dataclass
class _News:
    """What the episodes have to tell the replicas."""

    requests: list[Request] = field(default_factory=list)
    ended: list[int] = field(default_factory=list)


class TurnSampler:
    """Serves one batch of episodes."""

    def __init__(self, policy: Policy, reader: CompletionReader, pool: ProcessPool, is_interactive: bool) -> None:
        """`is_interactive` says that requests may come while others decode."""
        self.sampling_seconds = 0.0
        """For how long a replica has been at work."""
        self._policy = policy
        self._reader = reader
        self._pool = pool
        self._is_interactive = is_interactive
        self._queue: SimpleQueue[_News | None] = SimpleQueue()
        # Only the loop's thread touches these.
        self._news: _News | None = None
        self._waiting: dict[int, tuple[Episode, asyncio.Future[tuple[Completion, str]]]] = {}
        self._task: asyncio.Task[Any] | None = None

    async def sample(self, episode: Episode, max_new_tokens: int) -> tuple[Completion, str]:
        """Returns the episode's next turn, and its text."""
        turn = self._pool.loop.create_future()
        self._waiting[episode.seed] = episode, turn
        request = Request(episode.group, episode.prompt.tokens, max_new_tokens, episode.seed, episode.history)
        self._unsent().requests.append(request)
        return await turn

    def end(self, episode: Episode) -> None:
        if episode.turns:
            self._unsent().ended.append(episode.seed)

    def serve[Result](self, episodes: Coroutine[Any, Any, Result]) -> Result:
        """Runs a coroutine that calls `sample`, and returns once it has ended and cleaned up, however it ends."""
        policy = self._policy
        bursts = _bursts_per_call(policy.plan, self._is_interactive)
        session = policy.generation.open_session(policy.sampling_distribution, policy.stops, bursts)
        result = self._pool.submit(self._as_own_task(episodes))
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
            self._pool.loop.call_soon_threadsafe(self._cancel)
            with suppress(Exception, asyncio.CancelledError):
                result.result()
            raise
        session.abandon()
        return result.result()

    async def _as_own_task[Result](self, episodes: Coroutine[Any, Any, Result]) -> Result:
        self._task = asyncio.current_task()
        return await episodes

    def _cancel(self) -> None:
        if self._task:
            self._task.cancel()
        else:  # it has yet to take its first step
            self._pool.loop.call_soon(self._cancel)

    def _unsent(self) -> _News:
        """All that the episodes say in one round of the loop is sent together, after that round."""
        if not self._news:
            self._news = _News()
            self._pool.loop.call_soon(self._send)
        return self._news

    def _send(self) -> None:
        self._queue.put(self._news)
        self._news = None

    def _take_news(self, waits: bool) -> list[_News]:
        taken = [self._queue.get()] if waits else []
        gathers_until = time.monotonic() + (MAX_GATHER_SECONDS if waits and self._is_interactive else 0)
        with suppress(Empty):
            while True:
                taken.append(self._queue.get(block=time.monotonic() < gathers_until, timeout=QUIET_SECONDS))
        return [news for news in taken if news]

    def _deliver(self, completions: dict[int, Completion]) -> None:
        for chunk in batched(completions.items(), DETOKENISE_AT_ONCE):
            waiting = [self._waiting.pop(seed) for seed, _ in chunk]
            turns = [completion for _, completion in chunk]
            try:
                texts = self._detokenise(turns, [episode.tokens for episode, _ in waiting])
            except Exception as error:  # or else the loop would only log it, and the episodes would wait for ever
                for _, turn in waiting:
                    if not turn.done():
                        turn.set_exception(error)
                continue
            for (_, turn), completion, text in zip(waiting, turns, texts, strict=True):
                if not turn.done():  # it may have been cancelled
                    turn.set_result((completion, text))

    def _detokenise(self, completions: list[Completion], contexts: list[np.ndarray]) -> list[str]:
        return self._reader.texts([completion.tokens.tolist() for completion in completions], contexts)


def _bursts_per_call(plan: Plan, is_interactive: bool) -> int:
    """With one turn, replicas pause only so that finished groups are scored while the others decode."""
    ranks = plan.layout.world_size
    if is_interactive:
        return ceil_div(ranks, RANKS_PER_BURST)
    calls = min(MAX_PAUSES_FOR_REWARDS, MAX_CALLS_FOR_REWARDS // ranks)
    return ceil_div(plan.max_new_tokens, plan.decode_steps_per_sync * calls) if calls > 1 else 0
