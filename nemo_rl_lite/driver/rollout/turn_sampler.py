"""Lets episodes, which are coroutines on the pool's loop, await their turns. A subclass has them sampled."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

import numpy as np

from nemo_rl_lite.data.tokenization.completions import CompletionReader
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.driver.rollout.episode import Episode
from nemo_rl_lite.driver.rollout.process_pool import ProcessPool
from nemo_rl_lite.protocol.types import Completion, Request

DETOKENISE_AT_ONCE = 256
"""The tokenizer takes Python lists, which are ten times as large as the arrays."""


@dataclass
class News:
    """What the episodes have to tell the replicas."""

    requests: list[Request] = field(default_factory=list)
    ended: list[int] = field(default_factory=list)


class TurnSampler(ABC):
    """Serves one batch of episodes."""

    def __init__(self, policy: Policy, reader: CompletionReader, pool: ProcessPool) -> None:
        self._policy = policy
        self._reader = reader
        self._pool = pool
        # Only the loop's thread touches these.
        self._news: News | None = None
        self._waiting: dict[int, tuple[Episode, asyncio.Future[tuple[Completion, str]]]] = {}
        self._task: asyncio.Task[Any] | None = None

    async def sample(self, episode: Episode, max_new_tokens: int) -> tuple[Completion, str]:
        """Returns the episode's next turn, and its text."""
        request = self._request(episode, max_new_tokens)
        turn = self._pool.loop.create_future()
        self._waiting[episode.seed] = episode, turn
        self._unsent().requests.append(request)
        return await turn

    def end(self, episode: Episode) -> None:
        if episode.turns:
            self._unsent().ended.append(episode.seed)

    def start[Result](self, episodes: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Starts a coroutine that calls `sample`."""
        self._result = self._pool.submit(self._as_own_task(episodes))
        return self._result

    def cancel(self) -> None:
        self._pool.loop.call_soon_threadsafe(self._cancel)

    def wait_until_ended(self) -> None:
        """Returns once the coroutine has cleaned up, however it ends."""
        with suppress(Exception, asyncio.CancelledError):
            self._result.result()

    @abstractmethod
    def _send(self, news: News) -> None:
        """Has the requests sampled, and their completions given to `_deliver` on the loop."""

    def _request(self, episode: Episode, max_new_tokens: int) -> Request:
        return Request(episode.group, episode.prompt.tokens, max_new_tokens, episode.seed, episode.history)

    async def _as_own_task[Result](self, episodes: Coroutine[Any, Any, Result]) -> Result:
        self._task = asyncio.current_task()
        return await episodes

    def _cancel(self) -> None:
        if self._task:
            self._task.cancel()
        else:  # it has yet to take its first step
            self._pool.loop.call_soon(self._cancel)

    def _unsent(self) -> News:
        """All that the episodes say in one round of the loop is sent together, after that round."""
        if not self._news:
            self._news = News()
            self._pool.loop.call_soon(self._flush)
        return self._news

    def _flush(self) -> None:
        assert self._news
        self._send(self._news)
        self._news = None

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
