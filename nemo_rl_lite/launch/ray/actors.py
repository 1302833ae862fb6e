"""The Ray actors of one world of ranks: the trainers, a sampler or a scorer."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl_lite.launch.ray import compat
from nemo_rl_lite.launch.ray.actor import Actor, Role
from nemo_rl_lite.launch.ray.calls import ActorGroup
from nemo_rl_lite.launch.ray.cluster import RayCluster
from nemo_rl_lite.planning.plan import Plan


class Actors:
    """One actor for each rank. Only `wait_until_built` waits for them."""

    def __init__(
        self,
        plan: Plan,
        cluster: RayCluster,
        placement: Any,
        nodes: Sequence[int],
        log_folder: Path,
        role: Role,
        beside: "Actors | None" = None,
    ) -> None:
        """`nodes` has each rank's bundle in `placement`. With `beside`, each rank shares that rank's device."""
        self._scratch = cluster.scratch if plan.settings.cluster.num_nodes == 1 else None
        reserved = 0 if beside else 1
        actor_class = ray.remote(num_cpus=reserved, num_gpus=reserved if plan.device == "cuda" else 0)(Actor)
        strategies = [PlacementGroupSchedulingStrategy(placement, node) for node in nodes]
        actors = [actor_class.options(scheduling_strategy=strategy).remote() for strategy in strategies]
        self.group = ActorGroup(plan, actors, secrets.token_hex(4), log_folder, role)
        self._gpus: list[Any] = beside._gpus if beside else [actor.gpu.remote() for actor in actors]
        self._starting = [
            actor.start.remote(plan, rank, self.group.heartbeat_key(rank), log_folder, role, self._gpus[rank])
            for rank, actor in enumerate(actors)
        ]
        self._building: list[Any] = []

    def new_address(self) -> Any:
        """Returns a reference to a new init method of `torch.distributed`, whose first rank is this world's."""
        if self._scratch:
            return ray.put(f"file://{self._scratch}/{secrets.token_hex(4)}")  # opens no port
        return self.group.actors[0].free_address.remote()

    def start_building(self, model_folder: Path) -> None:
        rendezvous = self.new_address()
        self._building = [actor.build.remote(rendezvous, model_folder) for actor in self.group.actors]

    def wait_until_built(self) -> None:
        """Returns once every worker holds its shard of the model."""
        self.group.results_of(self._starting)
        self.group.results_of(self._building)

    def kill(self) -> None:
        for rank, actor in enumerate(self.group.actors):
            ray.kill(actor)
            compat.kv_delete(self.group.heartbeat_key(rank))
