"""One Ray actor for each rank, and the watch over them: a call ends with the first real error, and never hangs."""

import json
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl_lite.errors import RunError, UserError, WorkerError, WorkerLost
from nemo_rl_lite.launch.ray import compat
from nemo_rl_lite.launch.ray.actor import BEAT_SECONDS, Actor
from nemo_rl_lite.launch.ray.cluster import RayCluster
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight.memory import what_to_lower

GRACE_SECONDS = 3
"""After one rank's error, the wait for another's that may have caused it."""
ECHOES = ("gloo/transport", "DistBackendError", "DistNetworkError", "NCCL error")
"""Marks of an error that only says that another rank has gone."""


class RayWorkers:
    def __init__(self, plan: Plan, cluster: RayCluster, log_folder: Path, say: Callable[[str], None]) -> None:
        """Returns while the actors still import."""
        self.plan, self.cluster, self.log_folder, self.name = plan, cluster, log_folder, secrets.token_hex(4)
        each, nodes = plan.workers_per_node, plan.settings.cluster.num_nodes
        gpus = int(plan.device == "cuda")
        # Ranks count through TP and CP first, so those groups stay within a node where they fit.
        self.group = placement_group([{"CPU": each} | ({"GPU": each} if gpus else {})] * nodes, "STRICT_SPREAD")
        self._wait_for_room(f"{nodes} node(s) with {each} free {'GPU' if gpus else 'CPU'}(s) each", say)
        log_folder.mkdir(exist_ok=True)
        actor = ray.remote(num_cpus=1, num_gpus=gpus)(Actor)
        self.actors = [
            actor.options(scheduling_strategy=PlacementGroupSchedulingStrategy(self.group, rank // each)).remote()
            for rank in range(plan.layout.world_size)
        ]
        self._starting = [
            actor.start.remote(plan, rank, self._beat_key(rank), log_folder) for rank, actor in enumerate(self.actors)
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for rank, actor in enumerate(self.actors):
            ray.kill(actor)
            compat.kv_delete(self._beat_key(rank))
        remove_placement_group(self.group)

    def build(self, model_folder: Path) -> None:
        self._results(self._starting)
        if self.cluster.scratch and self.plan.settings.cluster.num_nodes == 1:
            rendezvous = f"file://{self.cluster.scratch}/{self.name}"  # opens no port
        else:
            [rendezvous] = self._results([self.actors[0].free_address.remote()])
        self._results([actor.build.remote(rendezvous, model_folder) for actor in self.actors])

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return self._results(
            [actor.call.remote(method, *own) for actor, own in zip(self.actors, arguments, strict=True)]
        )

    def _wait_for_room(self, wanted: str, say: Callable[[str], None]) -> None:
        limit = self.plan.settings.cluster.wait_timeout_seconds
        if self.group.wait(min(5, limit)):
            return
        say(f"Waiting up to {limit:g} s for {wanted}.")
        if not self.group.wait(max(0.1, limit - 5)):
            remove_placement_group(self.group)
            free = {name: ray.available_resources().get(name, 0) for name in ("CPU", "GPU")}
            raise RunError(
                f"The cluster did not offer {wanted} within cluster.wait_timeout_seconds={limit:g}. "
                f"It has {free['GPU']:g} GPU(s) and {free['CPU']:g} CPU(s) free."
            )

    def _results(self, calls: list[Any]) -> list[Any]:
        pending, results = {call: rank for rank, call in enumerate(calls)}, {}
        failures: list[tuple[int, Exception]] = []
        moves, last_move, give_up = None, time.monotonic(), None
        while pending and not (give_up and time.monotonic() > give_up):
            done, _ = ray.wait(list(pending), timeout=0.5 if give_up else BEAT_SECONDS)
            for call in done:
                rank = pending.pop(call)
                try:
                    results[rank] = ray.get(call)
                except ray.exceptions.RayError as error:
                    failures.append(self._explain(rank, error))
                    give_up = give_up or time.monotonic() + GRACE_SECONDS
            if not done and not give_up:
                if moves != (moves := [self._beat(rank)[1] for rank in pending.values()]):
                    last_move = time.monotonic()
                elif time.monotonic() - last_move > self.plan.settings.cluster.hang_timeout_seconds:
                    raise self._hung(list(pending.values()))
        if failures:
            raise min(failures, key=lambda failure: failure[0])[1] from None
        return [results[rank] for rank in range(len(calls))]

    def _explain(self, rank: int, error: Exception) -> tuple[int, Exception]:
        """With 0 for a cause and 1 for a mere effect."""
        cause = getattr(error, "cause", None)
        if isinstance(cause, UserError | RunError):
            return int(any(echo in str(cause) for echo in ECHOES)), cause
        if isinstance(error, ray.exceptions.RayTaskError):
            return 0, WorkerError(f"Worker {rank} failed:\n{error}")
        key, value = what_to_lower(self.plan, "training")
        return 0, WorkerLost(
            f"Worker {rank} died. Its output is in {self.log_folder / f'worker_{rank}.log'}. "
            f"If the machine ran out of memory, try {key}={value}."
        )

    def _hung(self, ranks: list[int]) -> WorkerLost:
        before = [self._beat(rank)[0] for rank in ranks]
        time.sleep(2 * BEAT_SECONDS)
        places = {}
        for rank, beats in zip(ranks, before, strict=True):
            now, _, place = self._beat(rank)
            places[rank] = "does not answer." if now == beats else f"is at:\n{place}"
        # Those that wait in a collective are waiting for the one that does not.
        rank = min(ranks, key=lambda rank: ("distributed" in places[rank], places[rank].startswith("is at")))
        limit = self.plan.settings.cluster.hang_timeout_seconds
        return WorkerLost(
            f"No worker has moved for cluster.hang_timeout_seconds={limit:g}. Worker {rank} {places[rank]}"
        )

    def _beat(self, rank: int) -> list[Any]:
        return json.loads(compat.kv_get(self._beat_key(rank)) or '[0, 0, ""]')

    def _beat_key(self, rank: int) -> str:
        return f"nemo_rl_lite/{self.name}/{rank}"
