"""Places one Ray actor for each rank, and builds a worker in each."""

import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Self

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl_lite.errors import RunError
from nemo_rl_lite.launch.ray import compat
from nemo_rl_lite.launch.ray.actor import Actor
from nemo_rl_lite.launch.ray.calls import ActorGroup
from nemo_rl_lite.launch.ray.cluster import RayCluster
from nemo_rl_lite.planning.plan import Plan


class RayWorkers:
    """The actors of one attempt at a run, with the resources that they hold."""

    def __init__(self, plan: Plan, cluster: RayCluster, log_folder: Path, say: Callable[[str], None]) -> None:
        """Returns while the actors still import."""
        self.plan = plan
        self.cluster = cluster
        per_node = plan.workers_per_node
        nodes = plan.settings.cluster.num_nodes
        on_gpu = plan.device == "cuda"
        bundle = {"CPU": per_node, "GPU": per_node} if on_gpu else {"CPU": per_node}
        # Ranks count through TP and CP first, so those groups stay within a node where they fit.
        self.placement = placement_group([bundle] * nodes, "STRICT_SPREAD")
        self._wait_for_room(f"{nodes} node(s) with {per_node} free {'GPU' if on_gpu else 'CPU'}(s) each", say)
        log_folder.mkdir(exist_ok=True)
        actor_class = ray.remote(num_cpus=1, num_gpus=1 if on_gpu else 0)(Actor)
        actors = []
        for rank in range(plan.layout.world_size):
            strategy = PlacementGroupSchedulingStrategy(self.placement, rank // per_node)
            actors.append(actor_class.options(scheduling_strategy=strategy).remote())
        self.group = ActorGroup(plan, actors, secrets.token_hex(4), log_folder)
        self.group.nodes = list(placement_group_table(self.placement)["bundles_to_node_id"].values())
        self._starting = [
            actor.start.remote(plan, rank, self.group.heartbeat_key(rank), log_folder)
            for rank, actor in enumerate(actors)
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for rank, actor in enumerate(self.group.actors):
            ray.kill(actor)
            compat.kv_delete(self.group.heartbeat_key(rank))
        remove_placement_group(self.placement)

    def build(self, model_folder: Path) -> ActorGroup:
        """Returns once every worker holds its shard of the model."""
        group = self.group
        group.results_of(self._starting)
        if self.cluster.scratch and self.plan.settings.cluster.num_nodes == 1:
            rendezvous = f"file://{self.cluster.scratch}/{group.name}"  # opens no port
        else:
            [rendezvous] = group.results_of([group.actors[0].free_address.remote()])
        group.results_of([actor.build.remote(rendezvous, model_folder) for actor in group.actors])
        return group

    def _wait_for_room(self, wanted: str, say: Callable[[str], None]) -> None:
        limit = self.plan.settings.cluster.wait_timeout_seconds
        if self.placement.wait(min(5, limit)):
            return
        say(f"Waiting up to {limit:g} s for {wanted}.")
        if not self.placement.wait(max(0.1, limit - 5)):
            remove_placement_group(self.placement)
            free = {name: ray.available_resources().get(name, 0) for name in ("CPU", "GPU")}
            raise RunError(
                f"The cluster did not offer {wanted} within cluster.wait_timeout_seconds={limit:g}. "
                f"It has {free['GPU']:g} GPU(s) and {free['CPU']:g} CPU(s) free."
            )
