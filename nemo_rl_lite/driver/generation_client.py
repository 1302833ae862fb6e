"""Shares sampling out among the replicas. A sample depends on its seed alone, and not on the replica that takes it."""

from collections import deque
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from nemo_rl_lite.driver.token_checks import check_ids, check_length
from nemo_rl_lite.driver.worker_group import Future, WorkerGroup
from nemo_rl_lite.planning.layout import ceil_div, round_up
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.interfaces import GenerationCalls
from nemo_rl_lite.protocol.types import Completion, Request, SamplingParams, StopCriteria

REFILLS_PER_WINDOW = 8
"""A replica asks for more once this part of its window is free. Each time costs it a round trip to the driver."""


class GenerationClient:
    """The driver's side of sampling."""

    def __init__(self, plan: Plan, workers: WorkerGroup) -> None:
        self.plan = plan
        self.workers = workers
        self._replica_of: dict[int, int] = {}
        """By seed. A later turn goes to the replica that has the earlier ones in its KV cache."""
        self._mean_completion_length = 0.0

    def sample(
        self, requests: Sequence[Request], sampling: SamplingParams, stops: StopCriteria, continues: bool
    ) -> list[Completion]:
        """Returns a completion for each request. With `continues`, they are later turns of the last call's samples."""
        self._check(requests)
        if not requests:
            return []
        replicas = self.plan.layout.replicas
        shares: list[list[Request]] = [[] for _ in range(replicas)]
        if continues:
            backlog = _Backlog([], replicas, window=1, group_size=1)
            for request in requests:
                shares[self._replica_of[request.seed]].append(request)
        else:
            self._replica_of.clear()
            ordered = sorted(requests, key=lambda request: request.group)
            group_size = len(ordered) // len({request.group for request in ordered})
            backlog = _Backlog(ordered, replicas, self._window(ordered, group_size), group_size)
            first = backlog.take(replicas * backlog.window)
            for index, request in enumerate(first):
                shares[index * replicas // len(first)].append(request)
        by_seed = self._run(shares, backlog, sampling, stops, continues)
        if not continues:
            self._mean_completion_length = fmean(len(completion.tokens) for completion in by_seed.values())
        return [by_seed[request.seed] for request in requests]

    def _run(
        self,
        shares: list[list[Request]],
        backlog: "_Backlog",
        sampling: SamplingParams,
        stops: StopCriteria,
        continues: bool,
    ) -> dict[int, Completion]:
        """Starts each replica on its share, and gives it more from the backlog whenever it has room."""
        workers = self.workers
        stops = workers.put(stops)  # with stop strings it holds the tokenizer
        completions: dict[int, Completion] = {}
        running: dict[Future[dict[int, Completion]], int] = {}
        unfinished = [0] * len(shares)

        def start(replica: int, requests: list[Request], continues: bool) -> None:
            self._replica_of.update((request.seed, replica) for request in requests)
            unfinished[replica] += len(requests)
            ranks = self.plan.layout.ranks_of_replica(replica)
            future = workers.submit(
                ranks, GenerationCalls.sample, workers.put(requests), sampling, stops, continues, backlog.refill_level
            )
            running[future] = replica

        for replica, share in enumerate(shares):
            start(replica, share, continues)
        while running:
            for future in workers.wait_any(running):
                replica = running.pop(future)
                completions |= future.result
                unfinished[replica] -= len(future.result)
                refill = backlog.refill(unfinished[replica])
                if refill or unfinished[replica]:
                    start(replica, refill, continues=True)
        return completions

    def _window(self, requests: Sequence[Request], group_size: int) -> int:
        """Returns how many sequences a replica can decode at once, going by the lengths in the call before."""
        plan = self.plan
        # Replicas that share experts decode in lockstep, so none becomes free before the others.
        if plan.layout.replicas == 1 or plan.layout.ep > 1 or not plan.settings.policy.generation.balance_replicas:
            return round_up(len(requests), group_size)
        prompt_tokens = fmean(len(request.prompt) for request in requests) / group_size
        fitting = int(plan.kv_cache_tokens / (prompt_tokens + self._mean_completion_length))
        return max(1, min(plan.decode_rows, fitting))

    def _check(self, requests: Sequence[Request]) -> None:
        prompts: dict[int, np.ndarray] = {}
        for request in requests:
            if not len(request.prompt) or request.max_new_tokens < 1:
                raise ValueError("A request needs a prompt, and room for at least one new token.")
            check_length(self.plan, len(request.prompt) + len(request.history) + request.max_new_tokens)
            prompt = prompts.setdefault(request.group, request.prompt)
            if prompt is not request.prompt and not np.array_equal(prompt, request.prompt):
                raise ValueError(f"The requests of group {request.group} have different prompts.")
        for prompt in prompts.values():
            check_ids(self.plan, prompt)
        if len({request.seed for request in requests}) < len(requests):
            raise ValueError("Each request needs a seed of its own.")


class _Backlog:
    """The requests that no replica has taken. They go out in whole groups, so that a prompt is computed once."""

    def __init__(self, requests: Sequence[Request], replicas: int, window: int, group_size: int) -> None:
        self._requests = deque(requests)
        self._replicas = replicas
        self._unit = min(group_size, window)
        fits_at_once = len(requests) <= replicas * window
        self.window = window if fits_at_once else window - window % self._unit
        """The most requests that a replica holds."""

    @property
    def refill_level(self) -> int:
        """The unfinished requests at which a replica comes back for more. With 0 it finishes them all."""
        if not self._requests:
            return 0
        return self.window - round_up(max(1, self.window // REFILLS_PER_WINDOW), self._unit)

    def take(self, count: int) -> list[Request]:
        return [self._requests.popleft() for _ in range(min(count, len(self._requests)))]

    def refill(self, unfinished: int) -> list[Request]:
        """Takes what a replica has room for, but no more than its share of what is left, so that all end together."""
        room = self.window - unfinished
        share = round_up(ceil_div(len(self._requests), self._replicas), self._unit)
        return self.take(min(room - room % self._unit, share))
