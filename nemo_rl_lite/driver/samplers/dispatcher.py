"""Decides which replica of which sampler takes which turn. Plain Python: no thread, no clock, no worker.

New episodes wait in one backlog, oldest first, from which a replica takes its share whenever it comes back. An
episode's later turns go to the replica that has its earlier ones in the KV cache.
"""

from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from nemo_rl_lite.planning.layout import ceil_div
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.types import Request

REMEMBERED_TURNS = 1024
"""The expected length of a sequence follows about this many of the last."""


@dataclass
class Work:
    """What one replica has yet to be told."""

    requests: list[Request] = field(default_factory=list)
    ended: list[int] = field(default_factory=list)


@dataclass(eq=False)
class _Replica:
    unfinished: dict[int, Request] = field(default_factory=dict)
    """By seed, with those in `work`."""
    work: Work = field(default_factory=Work)
    groups: dict[int, int] = field(default_factory=dict)
    """The group of each of its episodes that has not ended, by seed."""


class Dispatcher:
    """Holds every turn from when it is asked for until it is finished, so that none is lost with a sampler."""

    def __init__(self, plan: Plan) -> None:
        """`plan` is that of one sampler."""
        assert plan.settings.rollout
        self.turns = 0
        """Those that are asked for and not finished."""
        self._plan = plan
        self._group_size = plan.settings.rollout.num_generations_per_prompt
        self._replicas_of: dict[int, list[_Replica]] = {}
        self._backlog: deque[Request] = deque()
        self._replica_of_seed: dict[int, _Replica] = {}
        self._replica_of_group: dict[int, _Replica] = {}
        self._open_episodes: Counter[int] = Counter()
        """By group."""
        self._finished_turns = 0
        self._mean_tokens = 1.0

    @property
    def samplers(self) -> list[int]:
        return list(self._replicas_of)

    def join(self, sampler: int) -> None:
        self._replicas_of.setdefault(sampler, [_Replica() for _ in range(self._plan.layout.replicas)])

    def leave(self, sampler: int) -> int:
        """Puts a sampler's unfinished turns back at the head of the backlog, and returns their number."""
        replicas = self._replicas_of.pop(sampler, [])
        requests = [request for replica in replicas for request in replica.unfinished.values()]
        self._backlog.extendleft(reversed(requests))
        self.end([seed for replica in replicas for seed in replica.groups])
        self._replica_of_group = {group: at for group, at in self._replica_of_group.items() if at not in replicas}
        return len(requests)

    def add(self, requests: Iterable[Request], is_urgent: bool = False) -> None:
        """Urgent ones, and later turns whose sampler has gone, go ahead of the backlog."""
        ahead = []
        for request in requests:
            self.turns += 1
            replica = self._replica_of_seed.get(request.seed) or self._roomy_replica_of(request.group)
            if replica:
                self._give(replica, request)
            elif is_urgent or len(request.history):
                ahead.append(request)
            else:
                self._backlog.append(request)
        self._backlog.extendleft(reversed(ahead))

    def end(self, seeds: Iterable[int]) -> None:
        """Says which episodes will take no more turns."""
        for seed in seeds:
            replica = self._replica_of_seed.pop(seed, None)
            if not replica:  # its sampler has gone
                continue
            replica.work.ended.append(seed)
            group = replica.groups.pop(seed)
            self._open_episodes[group] -= 1
            if not self._open_episodes[group]:
                del self._open_episodes[group]
                self._replica_of_group.pop(group, None)

    def end_all(self) -> None:
        assert not self.turns
        self.end(list(self._replica_of_seed))

    def take(self, sampler: int) -> list[Work] | None:
        """Returns the work for each of a sampler's replicas, or None if it has nothing to decode."""
        replicas = self._replicas_of.get(sampler, [])
        for replica in replicas:
            self._fill(replica)
        if not any(replica.unfinished for replica in replicas):
            return None
        works = [replica.work for replica in replicas]
        for replica in replicas:
            replica.work = Work()
        return works

    def finish(self, lengths: Mapping[int, int]) -> None:
        """Takes the number of new tokens in each finished turn, by seed."""
        for seed, length in lengths.items():
            request = self._replica_of_seed[seed].unfinished.pop(seed)
            tokens = len(request.prompt) / self._group_size + len(request.history) + length
            self._finished_turns += 1
            self._mean_tokens += (tokens - self._mean_tokens) / min(self._finished_turns, REMEMBERED_TURNS)
        self.turns -= len(lengths)

    @property
    def _window(self) -> int:
        return self._plan.sequences_that_fit(self._mean_tokens, self._group_size)

    def _roomy_replica_of(self, group: int) -> _Replica | None:
        replica = self._replica_of_group.get(group)
        return replica if replica and len(replica.unfinished) < self._window else None

    def _fill(self, replica: _Replica) -> None:
        """Gives it up to an even share of all turns, in whole groups where it can, as they share their prompt."""
        backlog = self._backlog
        even_share = ceil_div(self.turns, len(self._replicas_of) * self._plan.layout.replicas)
        limit = min(self._window, even_share)
        while backlog and len(replica.unfinished) < limit:
            group = backlog[0].group
            for _ in range(limit):
                if not backlog or backlog[0].group != group:
                    break
                self._give(replica, backlog.popleft())

    def _give(self, replica: _Replica, request: Request) -> None:
        replica.work.requests.append(request)
        replica.unfinished[request.seed] = request
        if request.seed not in replica.groups:
            replica.groups[request.seed] = request.group
            self._open_episodes[request.group] += 1
            self._replica_of_seed[request.seed] = replica
            self._replica_of_group[request.group] = replica
