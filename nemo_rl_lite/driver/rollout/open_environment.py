"""One episode's environment, as the driver calls it in its process."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from nemo_rl_lite.driver.rollout.episode import Transcript
from nemo_rl_lite.driver.rollout.process_pool import CALL_ERRORS, Process, ProcessPool
from nemo_rl_lite.environments import instance
from nemo_rl_lite.environments.copies import Copy
from nemo_rl_lite.environments.definition import Definition
from nemo_rl_lite.rewards.calls import Observation
from nemo_rl_lite.user_code.messages import ProcessLost

MAX_TRACEBACK_CHARACTERS = 4000


class EpisodeFailed(Exception):
    """The episode cannot go on, and gets no reward. The first line names the method, and the rest the cause."""


class OpenEnvironment:
    """Each method raises `EpisodeFailed` if the instance raises, hangs or dies. A tool's exception is its result."""

    def __init__(self, definition: Definition, pool: ProcessPool, process: Process, max_characters: int) -> None:
        self.definition = definition
        self._pool = pool
        self._process = process
        self._max_characters = max_characters
        self._is_in_call = False
        self._has_instance = False

    async def reset(self, row: dict[str, Any], seed: int) -> Observation:
        await self._process.start()
        self._has_instance = True
        return await self._call("reset", instance.reset, self.definition.name, row, seed, self._max_characters)

    async def step(self, reply: str) -> instance.Step:
        return await self._call("step", instance.step, reply, self._max_characters)

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> Observation:
        return await self._call(name, instance.call_tool, name, arguments, self._max_characters)

    async def get_reward(self) -> float | None:
        return await self._call("get_reward", instance.get_reward)

    async def copy(self) -> Copy:
        return await self._call("The copy for the rewards", instance.copy, self.definition.name)

    async def close(self) -> str | None:
        """Returns what went wrong, if anything."""
        if not self._has_instance:
            return None
        try:
            if self._is_in_call:
                await self._process.interrupt()
            await self._call("close", instance.close)
        except (EpisodeFailed, ProcessLost) as error:
            return str(error)
        return None

    async def _call(self, method: str, function: Callable[..., Any], *arguments: Any) -> Any:
        self._is_in_call = True  # and stays so after a time-out, or if the driver is cancelled
        try:
            result = await self._process.call(function, *arguments, timeout=self._pool.config.timeout_seconds)
        except CALL_ERRORS as error:
            self._is_in_call = isinstance(error, TimeoutError)
            if isinstance(error, ProcessLost):
                self._has_instance = False
            raise EpisodeFailed(f"{method}:\n{_shortened(self._pool.explain(error))}") from None
        self._is_in_call = False
        return result


@asynccontextmanager
async def opened(
    definition: Definition, pool: ProcessPool, transcript: Transcript, max_characters: int
) -> AsyncIterator[OpenEnvironment]:
    """However the block ends, the environment is closed, and then its process is ended."""
    async with pool.episode_process() as process:
        environment = OpenEnvironment(definition, pool, process, max_characters)
        try:
            yield environment
        finally:
            closing = asyncio.ensure_future(environment.close())
            try:
                transcript.close_error = await asyncio.shield(closing)
            finally:
                await closing  # even if the run is cancelled just now


def _shortened(error: str) -> str:
    """A message may be megabytes long. Its start says what it is, and so do a traceback's last lines."""
    lines = [line[:400] for line in error.strip().splitlines()[-60:]]
    return "\n".join(lines)[-MAX_TRACEBACK_CHARACTERS:]
