"""All samplers that run apart from the trainers. This is all that the rest of the driver knows of them."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from nemo_rl_lite.driver.samplers.dispatcher import Dispatcher
from nemo_rl_lite.driver.samplers.sampler_thread import Deliver, SamplerThread, Shared, Usage
from nemo_rl_lite.driver.tracking.console import warn
from nemo_rl_lite.driver.train_client import TrainClient
from nemo_rl_lite.driver.worker_group import WorkerGroup
from nemo_rl_lite.errors import RunError
from nemo_rl_lite.protocol.interfaces import Meeting, WeightCalls
from nemo_rl_lite.protocol.types import Request, SamplingParams, StopCriteria

CLOSE_SECONDS = 30
MAX_UNEXPLAINED_FAILURES = 2
"""Of one weight update, in which no sampler was lost."""

type Members = dict[SamplerThread, WorkerGroup]


class SamplerPool:
    """Any thread may `submit`. The other methods are for the thread that calls the trainers."""

    def __init__(self, training: TrainClient) -> None:
        plan = training.plan
        launcher = training.workers.sampler_launcher
        assert plan.samplers and plan.settings.rollout and launcher
        lag = plan.settings.rollout.lag
        self._training = training
        self._launcher = launcher
        self._ranks_per_sampler = plan.samplers.plan.layout.world_size
        self._updates_in_flight = bool(lag and lag.in_flight)
        self._shared = Shared(Dispatcher(plan.samplers.plan))
        self._sent_changes: int | None = None
        self._meeting: Meeting | None = None
        self._members: Members = {}
        self._threads = [SamplerThread(index, plan, launcher, self._shared) for index in range(plan.samplers.count)]
        for thread in self._threads:
            thread.start()

    @property
    def is_behind(self) -> bool:
        """Whether the trainers have newer weights."""
        return self._sent_changes != self._training.changes

    def configure(self, sampling: SamplingParams, stops: StopCriteria, starts_afresh: bool) -> None:
        """No turn may be unfinished. Afresh, the samplers forget all earlier seeds and groups."""
        shared = self._shared
        with shared.changed:
            shared.sampling = sampling
            shared.stops = stops
            if starts_afresh:
                shared.dispatcher.end_all()
                shared.session += 1

    def submit(
        self, requests: Sequence[Request], deliver: Deliver, ended: Iterable[int] = (), is_urgent: bool = False
    ) -> None:
        """Returns at once. `ended` has the seeds of episodes that will take no more turns."""
        shared = self._shared
        with shared.changed:
            shared.count_turn_seconds()
            shared.receivers |= {request.seed: deliver for request in requests}
            shared.dispatcher.end(ended)
            shared.dispatcher.add(requests, is_urgent)
            if requests:
                shared.changed.notify_all()

    def update_weights(self) -> None:
        """Gives the samplers the trainers' weights, if they lack them. Unfinished turns go on under the new ones."""
        if not self.is_behind:
            return
        if self._sent_changes is None:
            self._wait_until(lambda: all(thread.workers for thread in self._threads))
        self._send_weights()
        # With a fixed lag some sampler must have this version before the trainers go on to the next.
        while not (self._updates_in_flight or self._shared.dispatcher.samplers):
            self._wait_until(lambda: bool(self._newcomers()))
            self._send_weights()

    def wait[Result](self, future: Future[Result]) -> Result:
        """Waits for what depends on the samplers. Meanwhile a sampler that replaces another gets its weights."""
        self._notify_when_done(future)
        while True:
            self._wait_until(lambda: future.done() or self._can_serve_newcomers())
            if future.done():
                return future.result()
            if self.is_behind:
                warn(
                    "No sampler is left with the weights that the fixed lag asks for. The unfinished turns are sampled "
                    "with newer ones, so from here on the run differs from one without the loss."
                )
            self._send_weights()

    def take_usage(self) -> Usage:
        shared = self._shared
        with shared.changed:
            shared.count_turn_seconds()
            usage = shared.usage
            shared.usage = Usage()
        return usage

    def close(self) -> None:
        with self._shared.changed:
            self._shared.is_closed = True
            self._shared.changed.notify_all()
            for thread in self._threads:
                self._launcher.kill(thread.index)
        for thread in self._threads:
            thread.join(CLOSE_SECONDS)

    def _newcomers(self) -> list[SamplerThread]:
        serving = set(self._shared.dispatcher.samplers)
        return [thread for thread in self._threads if thread.workers and thread.index not in serving]

    def _can_serve_newcomers(self) -> bool:
        """Once the trainers have moved on, a newcomer waits for the next update, unless no other sampler is left."""
        return bool(self._newcomers()) and not (self.is_behind and self._shared.dispatcher.samplers)

    def _send_weights(self) -> None:
        """No sampler takes a call from the first bucket on until all have all of them."""
        shared = self._shared
        with shared.changed:
            shared.is_paused = True
            shared.version = self._training.steps_done
        members = self._answering()
        unexplained_failures = 0
        while members:
            failure = self._transfer(members)
            if not failure:
                break
            self._meeting = None
            survivors = self._answering()
            if members.items() <= survivors.items():
                unexplained_failures += 1
            if unexplained_failures == MAX_UNEXPLAINED_FAILURES:
                raise RunError(f"The weights could not be sent to the samplers, although all are running: {failure}")
            members = survivors
        self._sent_changes = self._training.changes
        with shared.changed:
            for thread, workers in members.items():
                if thread.workers is workers:
                    shared.dispatcher.join(thread.index)
            shared.is_paused = False
            shared.changed.notify_all()

    def _answering(self) -> Members:
        """Waits until the samplers have come back from their calls. One may have died while it was idle."""
        with self._shared.changed:
            built = {thread: thread.workers for thread in self._threads if thread.workers}
        pings = {thread: thread.submit(workers, _ping) for thread, workers in built.items()}
        self._wait_for_all(pings.values())
        return {thread: built[thread] for thread, ping in pings.items() if not ping.cancelled()}

    def _transfer(self, members: Members) -> str | None:
        """Returns None, or why it failed."""
        trainers = self._training.workers
        if not self._meeting or members != self._members:
            size = trainers.size + len(members) * self._ranks_per_sampler
            self._meeting = Meeting(self._launcher.meeting_address(), size)
            self._members = members
        receipts = []
        for place, (thread, workers) in enumerate(members.items()):
            meeting = replace(self._meeting, first_rank=trainers.size + place * self._ranks_per_sampler)
            receipts.append(thread.submit(workers, partial(_receive, meeting, self._shared.version)))
        failures = trainers.call_all(WeightCalls.send_weights, self._meeting)
        self._wait_for_all(receipts)
        for receipt in receipts:
            failures += ["A sampler was lost."] if receipt.cancelled() else receipt.result()
        return next(filter(None, failures), None)

    def _wait_for_all(self, futures: Iterable[Future[Any]]) -> None:
        for future in futures:
            if not future.done():
                self._notify_when_done(future)
                self._wait_until(future.done)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Raises the error of any sampler that cannot be replaced."""
        shared = self._shared
        with shared.changed:
            shared.changed.wait_for(lambda: shared.error or condition())
            if shared.error:
                raise shared.error

    def _notify_when_done(self, future: Future[Any]) -> None:
        def notify(_: object) -> None:
            with self._shared.changed:
                self._shared.changed.notify_all()

        future.add_done_callback(notify)


def _ping(workers: WorkerGroup) -> None:
    workers.call_all(WeightCalls.ping)


def _receive(meeting: Meeting, version: int, workers: WorkerGroup) -> list[str | None]:
    return workers.call_all(WeightCalls.receive_weights, meeting, version)
