"""The `Launcher` that puts workers on Ray."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_rl_lite.driver.launcher import StartWorkers
from nemo_rl_lite.driver.tracking.console import say
from nemo_rl_lite.driver.worker_group import WorkerGroup
from nemo_rl_lite.launch.ray.cluster import RayCluster, connected, existing_address
from nemo_rl_lite.planning.plan import Plan

if TYPE_CHECKING:
    from nemo_rl_lite.launch.ray.workers import RayWorkers


@contextmanager
def on_ray(
    plan: Plan, log_folder: Path, head_ip: str | None = None, invite: Callable[[str], None] | None = None
) -> Iterator[StartWorkers]:
    """For other nodes to join, give this node's `head_ip`. `invite` is then told the cluster's address.

    Entering this starts only what is ours alone and takes a few seconds, because a run that fails early waits for it.
    An existing cluster, and other nodes, are left alone until workers are wanted.
    """
    with ExitStack() as stack:
        cluster = None
        started_ahead = []
        if not existing_address(plan, head_ip):
            cluster = stack.enter_context(connected(plan, head_ip))
            if plan.settings.cluster.num_nodes == 1:
                started_ahead.append(_start_actors(plan, cluster, log_folder))

        @contextmanager
        def start_workers(model_folder: Path) -> Iterator[WorkerGroup]:
            nonlocal cluster
            if cluster is None:
                cluster = stack.enter_context(connected(plan))
            if invite:
                invite(cluster.address)
            workers = started_ahead.pop() if started_ahead else _start_actors(plan, cluster, log_folder)
            with workers:
                yield workers.build(model_folder)

        yield start_workers


def _start_actors(plan: Plan, cluster: RayCluster, log_folder: Path) -> "RayWorkers":
    from nemo_rl_lite.launch.ray.workers import RayWorkers  # imports Ray, which only `connected` may do first

    return RayWorkers(plan, cluster, log_folder, say)
