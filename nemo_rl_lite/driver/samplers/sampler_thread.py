"""The thread that makes all calls on one sampler, and replaces it if it dies."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from nemo_rl_lite.driver.generation_session import RANKS_PER_BURST
from nemo_rl_lite.driver.samplers.dispatcher import Dispatcher, Work
from nemo_rl_lite.driver.samplers.launcher import SamplerLauncher
from nemo_rl_lite.driver.tracking.console import warn
from nemo_rl_lite.driver.worker_group import WorkerGroup
from nemo_rl_lite.errors import WorkerLost
from nemo_rl_lite.planning.layout import ceil_div
from nemo_rl_lite.planning.plan import Plan, Samplers
from nemo_rl_lite.protocol.interfaces import GenerationCalls, Pause, WeightCalls
from nemo_rl_lite.protocol.types import Completion, SamplingParams, StopCriteria

MAX_LOSSES_IN_A_STEP = 3
"""Then it is no accident. Something that it is asked for, or the machine, ends every sampler in its place."""

type Deliver = Callable[[dict[int, Completion]], None]
"""Takes finished turns by seed, on a sampler's thread."""


def bursts_per_call(samplers: Samplers) -> int:
    return ceil_div(samplers.share.workers, RANKS_PER_BURST)


@dataclass
class Usage:
    """What the samplers have done since it was last read."""

    sampling_seconds: float = 0.0
    """Summed over the samplers."""
    turn_seconds: float = 0.0
    """Summed over the turns that were asked for and not finished."""
    restarts: int = 0
    rerun_turns: int = 0


@dataclass
class Shared:
    """All that the threads share. It is read and changed under `changed`, which is then notified."""

    dispatcher: Dispatcher
    changed: threading.Condition = field(default_factory=threading.Condition)
    sampling: SamplingParams | None = None
    stops: StopCriteria | None = None
    session: int = 0
    """A sampler drops its KV cache when this changes."""
    version: int = 0
    receivers: dict[int, Deliver] = field(default_factory=dict)
    """By the seed of each unfinished turn."""
    usage: Usage = field(default_factory=Usage)
    is_paused: bool = False
    is_closed: bool = False
    error: BaseException | None = None
    _counted_until: float = 0.0

    def count_turn_seconds(self) -> None:
        """Call it before the number of turns changes."""
        now = time.perf_counter()
        self.usage.turn_seconds += self.dispatcher.turns * (now - self._counted_until)
        self._counted_until = now


class SamplerThread(threading.Thread):
    """Samples whenever the dispatcher has work for it, and between two calls runs the jobs that it is given."""

    def __init__(self, index: int, plan: Plan, launcher: SamplerLauncher, shared: Shared) -> None:
        """`plan` is the trainers'."""
        super().__init__(daemon=True)
        assert plan.samplers
        self.index = index
        self.workers: WorkerGroup | None = None
        """None until the sampler is built. A replacement has other workers."""
        self._layout = plan.samplers.plan.layout
        self._pause = Pause(after_bursts=bursts_per_call(plan.samplers))
        self._launcher = launcher
        self._shared = shared
        self._jobs: deque[tuple[Callable[[WorkerGroup], Any], Future[Any]]] = deque()
        self._losses: list[int] = []
        """The version of the weights at each."""
        self._has_served = False
        self._session: int | None = None
        self._stops: StopCriteria | None = None

    def submit[Result](self, workers: WorkerGroup, job: Callable[[WorkerGroup], Result]) -> Future[Result]:
        """Runs a job on these workers. The future is cancelled if they are lost first."""
        future: Future[Result] = Future()
        with self._shared.changed:
            if workers is self.workers:
                self._jobs.append((job, future))
            else:
                future.cancel()
            self._shared.changed.notify_all()
        return future

    def run(self) -> None:
        shared = self._shared
        try:
            while not shared.is_closed:
                try:
                    self._serve(self._build())
                except WorkerLost as error:
                    self._give_up_sampler(error)
        except BaseException as error:
            with shared.changed:
                shared.error = shared.error or error
                shared.changed.notify_all()

    def _build(self) -> WorkerGroup:
        shared = self._shared
        with shared.changed:  # so that none is started after the pool has killed all
            if shared.is_closed:
                raise WorkerLost("The run has ended.")
            workers = self._launcher.start(self.index)
        self._launcher.wait_until_built(self.index)
        workers.call_all(WeightCalls.ping)
        self._session = None
        self._stops = None
        self._has_served = True
        with shared.changed:
            self.workers = workers
            shared.changed.notify_all()
        return workers

    def _serve(self, workers: WorkerGroup) -> None:
        shared = self._shared
        while not shared.is_closed:
            with shared.changed:
                works = None if shared.is_paused or self._jobs else shared.dispatcher.take(self.index)
                if not (works or self._jobs or shared.is_closed):
                    shared.changed.wait()
            if works:
                self._sample(workers, works)
            elif self._jobs:
                job, future = self._jobs[0]
                result = job(workers)
                self._jobs.popleft()
                future.set_result(result)

    def _sample(self, workers: WorkerGroup, works: Sequence[Work]) -> None:
        shared = self._shared
        assert shared.sampling
        started = time.perf_counter()
        stops = None if shared.stops is self._stops else shared.stops  # with stop strings it holds the tokenizer
        continues = shared.session == self._session
        self._stops = shared.stops
        self._session = shared.session
        futures = []
        for replica, work in enumerate(works):
            ranks = self._layout.ranks_of_replica(replica)
            futures.append(
                workers.submit(
                    ranks,
                    GenerationCalls.sample,
                    work.requests,
                    shared.sampling,
                    stops,
                    continues,
                    self._pause,
                    work.ended,
                )
            )
        completions = {seed: one for result in workers.wait_all(futures) for seed, one in result.items()}
        by_receiver: dict[Deliver, dict[int, Completion]] = {}
        with shared.changed:
            shared.usage.sampling_seconds += time.perf_counter() - started
            shared.count_turn_seconds()
            shared.dispatcher.finish({seed: len(completion.tokens) for seed, completion in completions.items()})
            for seed, completion in completions.items():
                by_receiver.setdefault(shared.receivers.pop(seed), {})[seed] = completion
        for deliver, its_completions in by_receiver.items():
            deliver(its_completions)

    def _give_up_sampler(self, error: WorkerLost) -> None:
        shared = self._shared
        with shared.changed:
            if shared.is_closed:
                return
            self._losses.append(shared.version)
            if not self._has_served:
                raise error
            if self._losses.count(shared.version) == MAX_LOSSES_IN_A_STEP:
                raise WorkerLost(f"{error}\nThis sampler was lost {MAX_LOSSES_IN_A_STEP} times in one step.")
            self._launcher.kill(self.index)
            self.workers = None
            while self._jobs:
                self._jobs.popleft()[1].cancel()
            turns = shared.dispatcher.leave(self.index)
            shared.usage.restarts += 1
            shared.usage.rerun_turns += turns
            shared.changed.notify_all()
        warn(f"{error}\nA new sampler takes its place, and its {turns} unfinished turn(s) are sampled again.")
