"""Calls the rewards. A group is never split: one that fails is tried once more, as a whole."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

from nemo_rl_lite.driver.rollout.process_pool import CALL_ERRORS, Process, ProcessPool
from nemo_rl_lite.driver.rollout.tasks import all_of
from nemo_rl_lite.errors import RunError
from nemo_rl_lite.rewards import calls
from nemo_rl_lite.rewards.calls import RewardOutput
from nemo_rl_lite.rewards.reward import ENVIRONMENTS, JUDGE, rewards_of

type Group = dict[str, list[Any]]
"""The lists that a reward takes: `prompts`, `completions`, `completion_ids` and the row's columns."""


@dataclass
class RewardCall:
    """What has come of one reward on one group."""

    output: RewardOutput | None = None
    """From the last attempt that returned. It may hold values that are not finite."""
    errors: list[str] = field(default_factory=list)
    """What was wrong with each attempt that failed."""


class RewardCaller:
    """Retries what fails, and ends the run if a reward stops answering."""

    def __init__(self, pool: ProcessPool) -> None:
        self._pool = pool
        self._rewards = rewards_of(pool.config)
        self._async_rewards = {name for name, reward in self._rewards.items() if reward.is_async}
        self._reading_environments = {name for name, reward in self._rewards.items() if reward.takes(ENVIRONMENTS)}
        self._scored_group: dict[str, Group] = {}
        """For each reward, a group that it has scored."""
        self._timed_out_at: dict[str, float] = {}
        """For each reward, the end of its first time-out since its last answer."""

    @property
    def needs_environments(self) -> bool:
        return bool(self._reading_environments)

    def start_batch(self) -> None:
        self._timed_out_at.clear()

    async def score(self, group: Group, state: object) -> list[RewardCall]:
        """Returns a call for each entry of `env.rewards`."""
        return await all_of([self._call(name, group, state) for name in self._pool.config.rewards])

    async def _call(self, name: str, group: Group, state: object) -> RewardCall:
        if name == JUDGE:  # it does its own retries, sample by sample
            return RewardCall(await self._pool.judge.score(group))
        if self._pool.config.environment and name not in self._reading_environments:
            group = {key: values for key, values in group.items() if key != ENVIRONMENTS}
        call = RewardCall()
        # A second try runs alone, in case the first failed through another call in its process.
        for attempt in (self._beside_others if name in self._async_rewards else self._alone, self._alone):
            try:
                call.output = await attempt(name, group, state)
            except CALL_ERRORS as error:
                call.errors.append(self._pool.explain(error))
                continue
            not_finite = [value for value in call.output.values if value is not None and not math.isfinite(value)]
            if not not_finite:
                self._scored_group[name] = group
                break
            call.errors.append(f"It returned {not_finite[0]}. To give no score, return None.")
        return call

    async def _beside_others(self, name: str, group: Group, state: object) -> RewardOutput:
        return await self._pool.call_async(name, calls.score, self._rewards[name], group, state)

    async def _alone(self, name: str, group: Group, state: object) -> RewardOutput:
        async with self._pool.worker() as process:
            was_answering = name not in self._timed_out_at
            try:
                return await self._watched(process, name, group, state)
            except TimeoutError:
                if was_answering and name in self._scored_group:
                    await self._probe(process, name, state)
                raise

    async def _probe(self, process: Process, name: str, state: object) -> None:
        """Calls the reward on a group that it has scored before, which tells whether only the other group hangs."""
        try:
            await self._watched(process, name, self._scored_group[name], state)
        except CALL_ERRORS:
            return

    async def _watched(self, process: Process, name: str, group: Group, state: object) -> RewardOutput:
        timeout = self._pool.config.timeout_seconds
        await process.start()
        started = time.monotonic()
        try:
            output = await process.call_or_end(calls.score, self._rewards[name], group, state, timeout=timeout)
        except TimeoutError:
            if started >= self._timed_out_at.setdefault(name, time.monotonic()):
                raise RunError(
                    f"The reward {name} does not answer: it took longer than env.timeout_seconds={timeout:g} "
                    "twice in a row. If it is only slow, raise that."
                ) from None
            raise
        except CALL_ERRORS:
            self._timed_out_at.pop(name, None)
            raise
        self._timed_out_at.pop(name, None)
        return output
