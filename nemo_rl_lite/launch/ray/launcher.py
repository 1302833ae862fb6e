"""The `Launcher` that puts workers on Ray."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nemo_rl_lite.driver.launcher import StartWorkers
from nemo_rl_lite.driver.tracking.console import say
from nemo_rl_lite.driver.worker_group import WorkerGroup
from nemo_rl_lite.launch.ray.cluster import connected
from nemo_rl_lite.planning.plan import Plan


@contextmanager
def on_ray(
    plan: Plan, log_folder: Path, head_ip: str | None = None, invite: Callable[[str], None] | None = None
) -> Iterator[StartWorkers]:
    """For other nodes to join, give this node's `head_ip`. `invite` is then told the cluster's address."""
    with connected(plan, head_ip) as cluster:
        from nemo_rl_lite.launch.ray.workers import RayWorkers

        # Actors take long to import. They start ahead only where the GPUs that they hold are nobody else's.
        is_own_machine = cluster.scratch is not None and plan.settings.cluster.num_nodes == 1
        started_ahead = [RayWorkers(plan, cluster, log_folder, say)] if is_own_machine else []

        @contextmanager
        def start_workers(model_folder: Path) -> Iterator[WorkerGroup]:
            with started_ahead.pop() if started_ahead else RayWorkers(plan, cluster, log_folder, say) as workers:
                yield workers.build(model_folder)

        if invite:
            invite(cluster.address)
        yield start_workers
