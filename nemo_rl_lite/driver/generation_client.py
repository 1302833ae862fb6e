"""The driver's side of sampling: it checks requests, and starts the sessions that share them out."""

from collections.abc import Sequence
from concurrent.futures import Future
from threading import Lock

import numpy as np

from nemo_rl_lite.driver.generation_session import GenerationSession
from nemo_rl_lite.driver.samplers.pool import SamplerPool
from nemo_rl_lite.driver.token_checks import check_ids, check_length
from nemo_rl_lite.driver.worker_group import WorkerGroup
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.types import Completion, Request, SamplingParams, StopCriteria


class GenerationClient:
    """Samples a list of requests to its end, or opens a session that takes them as they come."""

    def __init__(self, plan: Plan, workers: WorkerGroup, samplers: SamplerPool | None = None) -> None:
        self.plan = plan
        self.workers = workers
        self._samplers = samplers
        self._session: GenerationSession | None = None

    def open_session(
        self, sampling: SamplingParams, stops: StopCriteria, bursts_per_call: int = 0
    ) -> GenerationSession:
        """Starts afresh: the replicas drop what they have cached. `bursts_per_call` is as in `Pause`."""
        expected_length = self._session.mean_completion_length if self._session else 0.0
        self._session = GenerationSession(self.plan, self.workers, bursts_per_call, expected_length)
        self._session.configure(sampling, stops)
        return self._session

    def sample(
        self, requests: Sequence[Request], sampling: SamplingParams, stops: StopCriteria, continues: bool
    ) -> list[Completion]:
        """Returns a completion for each request. With `continues`, they are later turns of the last call's samples."""
        self.check(requests)
        if not requests:
            return []
        if self._samplers:
            self._samplers.configure(sampling, stops, starts_afresh=not continues or self._samplers.is_behind)
            return _sample_apart(self._samplers, requests)
        if continues and self._session:
            session = self._session
            session.configure(sampling, stops)
        else:
            session = self.open_session(sampling, stops)
        session.add(requests)
        by_seed: dict[int, Completion] = {}
        while session.start_replicas():
            by_seed |= session.wait()
        return [by_seed[request.seed] for request in requests]

    def check(self, requests: Sequence[Request]) -> None:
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


def _sample_apart(samplers: SamplerPool, requests: Sequence[Request]) -> list[Completion]:
    by_seed: dict[int, Completion] = {}
    all_done: Future[None] = Future()
    lock = Lock()

    def deliver(completions: dict[int, Completion]) -> None:
        with lock:
            by_seed.update(completions)
            if len(by_seed) == len(requests):
                all_done.set_result(None)

    samplers.update_weights()
    samplers.submit(sorted(requests, key=lambda request: request.group), deliver)
    samplers.wait(all_done)
    return [by_seed[request.seed] for request in requests]
