"""Calls on Ray actors, and the watch over them: a call ends with the first real error, and never hangs."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import ray

from nemo_rl_lite.driver.worker_group import WorkerGroup
from nemo_rl_lite.errors import RunError, UserError, WorkerError, WorkerLost
from nemo_rl_lite.launch.ray import heartbeat
from nemo_rl_lite.launch.ray.actor import TRAINER, Role
from nemo_rl_lite.launch.ray.hosts import hosts_on
from nemo_rl_lite.launch.ray.packed_calls import pack
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight.memory import what_to_lower
from nemo_rl_lite.protocol.interfaces import Call
from nemo_rl_lite.user_code.host import Host

GRACE_SECONDS = 3
"""After an error that only says that another rank has gone, the wait for that rank's own."""
GATHER_SECONDS = 0.01
"""After one rank's answer, the wait for more. Each poll costs time for every rank that is still at work."""
PEER_LOST_MESSAGES = ("gloo/transport", "DistBackendError", "DistNetworkError", "NCCL error")
"""An error with one of these only says that another rank has gone."""


class ActorGroup(WorkerGroup):
    """A `WorkerGroup` of running actors, one for each rank."""

    def __init__(self, plan: Plan, actors: Sequence[Any], name: str, log_folder: Path, role: Role = TRAINER) -> None:
        super().__init__(len(actors))
        self.plan = plan
        self.actors = actors
        self.name = name
        self.log_folder = log_folder
        self.role = role
        self.nodes: Sequence[str] = ()
        """Ray's ids of the nodes that the actors are on."""
        self._heartbeat_seconds = heartbeat.interval_seconds(plan)
        self._refs: dict[int, Any] = {}
        self._packed: tuple[Any, ...] = ()

    def put(self, value: Any) -> Any:
        return ray.put(value)

    def other_hosts(self, prepare: Callable[[], object]) -> AbstractContextManager[Sequence[Host]]:
        return hosts_on(self.nodes, prepare)

    def heartbeat_key(self, rank: int) -> str:
        return f"nemo_rl_lite/{self.name}/{rank}"

    def results_of(self, refs: Sequence[Any]) -> list[Any]:
        """Waits for one call on each of the first ranks, under the same watch as a worker's calls."""
        pending = dict(enumerate(refs))
        results: dict[int, Any] = {}
        while pending:
            results |= self._some_results(pending)
            pending = {rank: ref for rank, ref in pending.items() if rank not in results}
        return [results[rank] for rank in range(len(refs))]

    def _send(self, rank: int, call: Call) -> None:
        if call.wants_result:  # the first of a call's ranks
            self._packed = pack(call)
        self._refs[rank] = self.actors[rank].call.remote(call.wants_result, *self._packed)

    def _receive(self, ranks: Collection[int]) -> dict[int, Any]:
        self._packed = ()  # it may refer to a batch in Ray's store
        results = self._some_results({rank: self._refs[rank] for rank in ranks})
        for rank in results:
            del self._refs[rank]  # or else Ray would keep the result in its store
        return results

    def _some_results(self, pending: dict[int, Any]) -> dict[int, Any]:
        """Takes a call's reference for each rank, and returns the results of one or more, by rank."""
        self._wait_for_one(pending)
        results, failures = self._ended(pending, GATHER_SECONDS)
        if not failures:
            return results
        if not _root_causes(failures):
            _, later_failures = self._ended(pending, GRACE_SECONDS)
            failures += later_failures
        raise (_root_causes(failures) or failures)[0] from None

    def _wait_for_one(self, pending: dict[int, Any]) -> None:
        """Waits until one of the calls ends, or raises once none of their ranks has moved for too long."""
        last_progress = None
        last_move = time.monotonic()
        limit = self.plan.settings.cluster.hang_timeout_seconds
        # Reading the heartbeats takes a round trip for each rank, so it is done no more often than the limit needs.
        poll_seconds = max(self._heartbeat_seconds, limit / 30)
        while True:
            done, _ = ray.wait(list(pending.values()), timeout=poll_seconds)
            if done:
                return
            progress = [self._heartbeat(rank).progress for rank in pending]
            if progress != last_progress:
                last_progress = progress
                last_move = time.monotonic()
            elif time.monotonic() - last_move > limit:
                raise self._hang_error(list(pending))

    def _ended(self, pending: dict[int, Any], timeout: float) -> tuple[dict[int, Any], list[Exception]]:
        """Returns the results and the errors of the calls that end within the time."""
        rank_of = {ref: rank for rank, ref in pending.items()}
        done, _ = ray.wait(list(rank_of), num_returns=len(rank_of), timeout=timeout)
        results = {}
        failures = []
        for ref in done:
            try:
                results[rank_of[ref]] = ray.get(ref)
            except ray.exceptions.RayError as error:
                failures.append(self._explain(rank_of[ref], error))
        return results, failures

    def _explain(self, rank: int, error: Exception) -> Exception:
        cause = getattr(error, "cause", None)
        if isinstance(cause, UserError | RunError):
            return cause
        if isinstance(error, ray.exceptions.RayTaskError):
            return WorkerError(f"{self.role.title} {rank} failed:\n{error}")
        key, value = what_to_lower(self.plan, "training" if self.plan.trains else "sampling")
        return WorkerLost(
            f"{self.role.title} {rank} died. Its output is in {self.role.log_file(self.log_folder, rank)}. "
            f"If the machine ran out of memory, try {key}={value}."
        )

    def _hang_error(self, ranks: list[int]) -> WorkerLost:
        """Returns the error that names the rank which most likely holds up the others."""
        before = {rank: self._heartbeat(rank) for rank in ranks}
        time.sleep(2 * self._heartbeat_seconds)
        after = {rank: self._heartbeat(rank) for rank in ranks}
        silent = [rank for rank in ranks if after[rank].beats == before[rank].beats]
        if silent:
            suspect = f"{self.role.title} {silent[0]} does not answer."
        else:
            # Those that wait in a collective are waiting for one that does not.
            outside_collectives = [rank for rank in ranks if "distributed" not in after[rank].stack]
            rank = (outside_collectives or ranks)[0]
            suspect = f"{self.role.title} {rank} is at:\n{after[rank].stack}"
        limit = self.plan.settings.cluster.hang_timeout_seconds
        subject = "No worker of one sampler" if self.plan.is_sampler else "No worker"
        return WorkerLost(f"{subject} has moved for cluster.hang_timeout_seconds={limit:g}. {suspect}")

    def _heartbeat(self, rank: int) -> heartbeat.Heartbeat:
        return heartbeat.read(self.heartbeat_key(rank))


def _root_causes(failures: list[Exception]) -> list[Exception]:
    """Returns the errors that say more than that another rank has gone."""
    return [error for error in failures if not any(message in str(error) for message in PEER_LOST_MESSAGES)]
