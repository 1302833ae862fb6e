"""Reserves a run's part of the cluster, and places the trainers, samplers and scorers in it."""

from collections.abc import Callable
from pathlib import Path
from typing import Self

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from nemo_rl_lite.driver.samplers.launcher import SamplerLauncher
from nemo_rl_lite.errors import RunError
from nemo_rl_lite.launch.ray.actor import TRAINER, Role
from nemo_rl_lite.launch.ray.actors import Actors
from nemo_rl_lite.launch.ray.calls import ActorGroup
from nemo_rl_lite.launch.ray.cluster import RayCluster
from nemo_rl_lite.models import hub
from nemo_rl_lite.planning.plan import Plan


class RayWorkers(SamplerLauncher):
    """The actors of one attempt at a run, with the resources that they hold."""

    def __init__(self, plan: Plan, cluster: RayCluster, log_folder: Path, say: Callable[[str], None]) -> None:
        """Returns while the actors still import."""
        self.plan = plan
        self.cluster = cluster
        self._log_folder = log_folder
        per_node = plan.workers_per_node
        nodes = plan.settings.cluster.num_nodes
        on_gpu = plan.device == "cuda"
        bundle = {"CPU": per_node, "GPU": per_node} if on_gpu else {"CPU": per_node}
        self.placement = placement_group([bundle] * nodes, "STRICT_SPREAD")
        self._wait_for_room(f"{nodes} node(s) with {per_node} free {'GPU' if on_gpu else 'CPU'}(s) each", say)
        log_folder.mkdir(exist_ok=True)
        # Ranks count through TP and CP first, so those groups stay within a node where they fit.
        trainer_nodes = [plan.trainer_share.node_of(rank) for rank in range(plan.layout.world_size)]
        self._trainers = Actors(plan, cluster, self.placement, trainer_nodes, log_folder, TRAINER)
        self._scorers = {
            key: Actors(scorer, cluster, self.placement, trainer_nodes, log_folder, _role_of(key), self._trainers)
            for key, scorer in plan.scorers.items()
        }
        self._samplers = {
            index: self._new_sampler(index) for index in range(plan.samplers.count if plan.samplers else 0)
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for actors in (self._trainers, *self._scorers.values(), *self._samplers.values()):
            actors.kill()
        remove_placement_group(self.placement)

    def build(self, model_folder: Path) -> ActorGroup:
        """Returns the trainers once they and any scorers hold their models. The samplers load it meanwhile."""
        self._model_folder = model_folder
        for actors in (self._trainers, *self._samplers.values()):
            actors.start_building(model_folder)
        for key, actors in self._scorers.items():
            actors.start_building(hub.fetch_weights(self.plan.scorers[key].model_name))
        for actors in (self._trainers, *self._scorers.values()):
            actors.wait_until_built()
        group = self._trainers.group
        group.scorers = {key: actors.group for key, actors in self._scorers.items()}
        group.nodes = list(placement_group_table(self.placement)["bundles_to_node_id"].values())
        group.sampler_launcher = self
        return group

    def start(self, index: int) -> ActorGroup:
        if index not in self._samplers:
            self._samplers[index] = self._new_sampler(index)
            self._samplers[index].start_building(self._model_folder)
        return self._samplers[index].group

    def wait_until_built(self, index: int) -> None:
        self._samplers[index].wait_until_built()

    def kill(self, index: int) -> None:
        if index in self._samplers:
            self._samplers.pop(index).kill()

    def meeting_address(self) -> str:
        [address] = self._trainers.group.results_of([self._trainers.new_address()])
        return address

    def _new_sampler(self, index: int) -> Actors:
        samplers = self.plan.samplers
        assert samplers
        size = samplers.plan.layout.world_size
        nodes = [samplers.share.node_of(index * size + rank) for rank in range(size)]
        role = Role(f"Sampler {index}'s worker", f"sampler_{index}")
        return Actors(samplers.plan, self.cluster, self.placement, nodes, self._log_folder, role)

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


def _role_of(scorer_key: str) -> Role:
    name = scorer_key.rpartition(".")[2]
    return Role(f"The {name.replace('_', ' ')}'s worker", name)
