"""Shares sampling out among the replicas. A sample depends on its seed alone, and not on the replica that takes it."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from nemo_rl_lite.driver.worker_group import Future, WorkerGroup
from nemo_rl_lite.planning.layout import ceil_div, round_up
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.interfaces import GenerationCalls, Pause
from nemo_rl_lite.protocol.types import Completion, Request, SamplingParams, StopCriteria

REFILLS_PER_WINDOW = 8
"""A replica asks for more once this part of its window is free. Each time costs it a round trip to the driver."""
NO_WINDOW = 2**30
RANKS_PER_BURST = 32
"""Each pause costs the driver a call to every rank, so more ranks pause less often."""


@dataclass(eq=False)
class _Replica:
    """What the driver knows of one copy of the model, and what it has yet to tell it."""

    ranks: Sequence[int]
    unfinished: int = 0
    """Its requests, with those in `inbox`."""
    inbox: list[Request] = field(default_factory=list)
    ended: list[int] = field(default_factory=list)
    has_started: bool = False
    is_configured: bool = False


class GenerationSession:
    """Sampling with one set of weights. Requests may be added while others decode, and their KV cache is kept."""

    def __init__(self, plan: Plan, workers: WorkerGroup, bursts_per_call: int, expected_length: float) -> None:
        self._plan = plan
        self._workers = workers
        self._bursts_per_call = bursts_per_call
        self._expected_length = expected_length
        self._replicas = [_Replica(plan.layout.ranks_of_replica(index)) for index in range(plan.layout.replicas)]
        self._in_lockstep = plan.layout.ep > 1
        """Replicas that share experts make their passes together, so they also start and pause together."""
        self._running: dict[Future[dict[int, Completion]], _Replica] = {}
        self._backlog: _Backlog | None = None
        self._replica_of_seed: dict[int, _Replica] = {}
        self._replica_of_group: dict[int, _Replica] = {}
        self._sampled_tokens = 0

    @property
    def mean_completion_length(self) -> float:
        """Over all turns of a sample."""
        return self._sampled_tokens / max(1, len(self._replica_of_seed))

    def configure(self, sampling: SamplingParams, stops: StopCriteria) -> None:
        self._sampling = sampling
        self._stops = self._workers.put(stops) if stops.decoder else stops
        for replica in self._replicas:
            replica.is_configured = False

    def add(self, requests: Iterable[Request]) -> None:
        """A later turn goes to the replica that has the earlier ones, and a latecomer to the one with its prompt."""
        new = []
        for request in requests:
            replica = self._replica_of_seed.get(request.seed) or self._replica_of_group.get(request.group)
            if replica:
                self._give(replica, [request])
            else:
                new.append(request)
        if not new:
            return
        new.sort(key=lambda request: request.group)
        if not self._backlog:
            group_size = len(new) // len({request.group for request in new})
            self._backlog = _Backlog(len(new), len(self._replicas), self._window(new, group_size), group_size)
        self._backlog.requests.extend(new)

    def end(self, seeds: Iterable[int]) -> None:
        """Says which samples will take no more turns, so that they do not push others out of the KV cache."""
        for seed in seeds:
            self._replica_of_seed[seed].ended.append(seed)

    def start_replicas(self) -> bool:
        """Starts each replica that is free and has work. Returns whether any is now at work."""
        busy = set(self._running.values())
        free = [replica for replica in self._replicas if replica not in busy]
        self._deal_backlog(free)
        # All take part in the first call, which may have to finish gathering the last update's weights.
        is_first_call = not self._replicas[0].is_configured
        starts_all = (self._in_lockstep or is_first_call) and any(replica.unfinished for replica in free)
        for replica in free:
            if replica.unfinished or starts_all:
                self._start(replica)
        return bool(self._running)

    def wait(self) -> dict[int, Completion]:
        """Waits until a replica comes back, and returns what has finished, by seed. That may be nothing."""
        if self._in_lockstep:
            self._workers.wait_all(list(self._running))
        completions: dict[int, Completion] = {}
        for future in self._workers.wait_any(self._running):
            self._running.pop(future).unfinished -= len(future.result)
            completions |= future.result
        self._sampled_tokens += sum(len(completion.tokens) for completion in completions.values())
        return completions

    def abandon(self) -> None:
        """Waits for the calls in flight, after which the workers can do something else."""
        self._workers.wait_all(list(self._running))
        self._running.clear()

    def _deal_backlog(self, free: list[_Replica]) -> None:
        backlog = self._backlog
        if not backlog:
            return
        replicas = self._replicas
        if any(replica.unfinished for replica in replicas):
            for replica in sorted(free, key=lambda replica: replica.unfinished):
                self._give(replica, backlog.refill(replica.unfinished))
            return
        first = backlog.take(len(replicas) * backlog.window)
        for index, request in enumerate(first):
            self._give(replicas[index * len(replicas) // len(first)], [request])

    def _give(self, replica: _Replica, requests: Sequence[Request]) -> None:
        replica.inbox += requests
        replica.unfinished += len(requests)
        for request in requests:
            self._replica_of_seed[request.seed] = replica
            self._replica_of_group[request.group] = replica

    def _start(self, replica: _Replica) -> None:
        assert self._backlog
        pause = Pause(0 if self._in_lockstep else self._backlog.refill_level, self._bursts_per_call)
        stops = None if replica.is_configured else self._stops  # with stop strings it holds the tokenizer
        future = self._workers.submit(
            replica.ranks,
            GenerationCalls.sample,
            replica.inbox,
            self._sampling,
            stops,
            replica.has_started,
            pause,
            replica.ended,
        )
        self._running[future] = replica
        replica.inbox = []
        replica.ended = []
        replica.has_started = True
        replica.is_configured = True

    def _window(self, requests: Sequence[Request], group_size: int) -> int:
        """Returns how many sequences a replica can decode at once, going by the lengths in the session before."""
        plan = self._plan
        if len(self._replicas) == 1 or self._in_lockstep or not plan.settings.policy.generation.balance_replicas:
            return NO_WINDOW
        prompt_tokens = fmean(len(request.prompt) for request in requests) / group_size
        return plan.sequences_that_fit(prompt_tokens + self._expected_length, group_size)


class _Backlog:
    """The requests that no replica has taken. They go out in whole groups, so that a prompt is computed once."""

    def __init__(self, first_count: int, replicas: int, window: int, group_size: int) -> None:
        self.requests: deque[Request] = deque()
        self._replicas = replicas
        self._unit = min(group_size, window)
        fits_at_once = first_count <= replicas * window
        self.window = window if fits_at_once else window - window % self._unit
        """The most requests that a replica holds."""

    @property
    def refill_level(self) -> int:
        """The unfinished requests at which a replica comes back for more. With 0 it finishes them all."""
        if not self.requests:
            return 0
        return self.window - round_up(max(1, self.window // REFILLS_PER_WINDOW), self._unit)

    def take(self, count: int) -> list[Request]:
        return [self.requests.popleft() for _ in range(min(count, len(self.requests)))]

    def refill(self, unfinished: int) -> list[Request]:
        """Takes what a replica has room for, but no more than its share of what is left, so that all end together."""
        room = self.window - unfinished
        share = round_up(ceil_div(len(self.requests), self._replicas), self._unit)
        return self.take(min(room - room % self._unit, share))
