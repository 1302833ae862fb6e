"""Schedules the calls of rewards. A group is never split: one that fails is tried once more, as a whole."""

import math
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any

from pebble import ProcessExpired, ProcessPool

from nemo_rl_lite.driver.rollout import user_calls
from nemo_rl_lite.errors import RunError

MAX_ATTEMPTS = 2


@dataclass
class RewardCall:
    """One reward on one group, and what has come of it so far."""

    name: str
    group: dict[str, list[Any]]
    output: user_calls.RewardOutput | None = None
    """From the last attempt that returned. It may hold values that are not finite."""
    errors: list[str] = field(default_factory=list)
    """What was wrong with each attempt that failed."""
    is_probe: bool = False
    """A probe only asks whether the reward still answers."""


class RewardScheduler:
    """Keeps the pool's processes busy, retries what fails, and ends the run if a reward stops answering."""

    def __init__(self, pool: ProcessPool, size: int, timeout: float) -> None:
        self._pool = pool
        self._size = size
        self._timeout = timeout
        self._scored_group: dict[str, dict[str, list[Any]]] = {}
        """For each reward, a group that it has scored."""
        self._timed_out_at: dict[str, float] = {}
        """For each reward, the end of its first time-out since its last answer."""

    def run(self, calls: Iterable[RewardCall], state: object) -> None:
        """Fills in each call's `output` and `errors`."""
        waiting = deque(calls)
        running: dict[Future[Any], tuple[RewardCall, float]] = {}
        self._timed_out_at.clear()
        while waiting or running:
            # No call waits in the pool's own queue, so that a probe can go first.
            while waiting and len(running) < self._size:
                call = waiting.popleft()
                future = self._pool.schedule(user_calls.score, (call.name, call.group, state), timeout=self._timeout)
                running[future] = call, time.monotonic()
            for done in wait(running, return_when=FIRST_COMPLETED).done:
                call, started = running.pop(done)
                if isinstance(done.exception(), TimeoutError):
                    waiting.extendleft(self._probes_after_time_out(call, started))
                else:
                    self._timed_out_at.pop(call.name, None)
                if call.is_probe:
                    continue
                has_succeeded = self._record_attempt(call, done)
                if not has_succeeded and len(call.errors) < MAX_ATTEMPTS:
                    waiting.append(call)

    def explain(self, error: BaseException) -> str:
        if isinstance(error, TimeoutError):
            return f"It took longer than env.timeout_seconds={self._timeout:g}."
        if isinstance(error, ProcessExpired):
            return f"Its process ended with status {error.exitcode}."
        return str(error)

    def _record_attempt(self, call: RewardCall, future: Future[user_calls.RewardOutput]) -> bool:
        """Returns whether the attempt succeeded."""
        error = future.exception()
        if error:
            call.errors.append(self.explain(error))
            return False
        call.output = future.result()
        for value in call.output.values:
            if value is not None and not math.isfinite(value):
                call.errors.append(f"It returned {value}. To give no score, return None.")
                return False
        self._scored_group[call.name] = call.group
        return True

    def _probes_after_time_out(self, call: RewardCall, started: float) -> list[RewardCall]:
        """Returns a call on a group that the reward has scored before, which tells whether only this group hangs."""
        if started >= self._timed_out_at.get(call.name, math.inf):
            raise RunError(
                f"The reward {call.name} does not answer: it took longer than env.timeout_seconds={self._timeout:g} "
                "twice in a row. If it is only slow, raise that."
            )
        if call.name in self._timed_out_at:
            return []
        self._timed_out_at[call.name] = time.monotonic()
        if call.name not in self._scored_group:
            return []
        return [RewardCall(call.name, self._scored_group[call.name], is_probe=True)]
