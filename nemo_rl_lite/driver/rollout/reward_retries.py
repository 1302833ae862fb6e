"""Gets each group its answer from each reward. A group is never split: one that fails is tried once more, whole."""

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

ATTEMPTS = 2


@dataclass
class Call:
    name: str
    lists: dict[str, list[Any]]
    returned: user_calls.Returned | None = None
    """By the last attempt that returned. It may hold values that are not finite."""
    faults: list[str] = field(default_factory=list)
    """What was wrong with each attempt that failed."""
    is_probe: bool = False
    """It only asks whether the reward still answers."""


class Caller:
    def __init__(self, pool: ProcessPool, size: int, timeout: float) -> None:
        self.pool, self.size, self.timeout = pool, size, timeout
        self._answered: dict[str, dict[str, list[Any]]] = {}
        """For each reward, a group that it has scored."""
        self._silent_since: dict[str, float] = {}
        """The end of its first time-out since its last answer."""

    def run(self, calls: Iterable[Call], state: object) -> None:
        waiting, running = deque(calls), dict[Future[Any], tuple[Call, float]]()
        self._silent_since.clear()
        while waiting or running:
            # None waits in the pool's own queue, so that a probe can go first.
            while waiting and len(running) < self.size:
                call = waiting.popleft()
                scheduled = self.pool.schedule(user_calls.score, (call.name, call.lists, state), timeout=self.timeout)
                running[scheduled] = call, time.monotonic()
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                call, started = running.pop(future)
                if isinstance(future.exception(), TimeoutError):
                    waiting.extendleft(self._after_time_out(call, started))
                else:
                    self._silent_since.pop(call.name, None)
                if not call.is_probe and not self._take(call, future) and len(call.faults) < ATTEMPTS:
                    waiting.append(call)

    def explain(self, error: BaseException) -> str:
        if isinstance(error, TimeoutError):
            return f"It took longer than env.timeout_seconds={self.timeout:g}."
        return f"Its process ended with status {error.exitcode}." if isinstance(error, ProcessExpired) else str(error)

    def _take(self, call: Call, future: Future[Any]) -> bool:
        """Whether the attempt was faultless."""
        if error := future.exception():
            call.faults.append(self.explain(error))
            return False
        call.returned = returned = future.result()
        if odd := [value for value in returned.values if value is not None and not math.isfinite(value)]:
            call.faults.append(f"It returned {odd[0]}. To give no score, return None.")
            return False
        self._answered[call.name] = call.lists
        return True

    def _after_time_out(self, call: Call, started: float) -> list[Call]:
        """One group may be at fault, or the reward. A group that it has scored before tells which."""
        if started >= self._silent_since.get(call.name, math.inf):
            raise RunError(
                f"The reward {call.name} does not answer: it took longer than env.timeout_seconds={self.timeout:g} "
                "twice in a row. If it is only slow, raise that."
            )
        if call.name in self._silent_since:
            return []
        self._silent_since[call.name] = time.monotonic()
        return [Call(call.name, self._answered[call.name], is_probe=True)] if call.name in self._answered else []
