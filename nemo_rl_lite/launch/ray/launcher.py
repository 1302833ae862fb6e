"""The `run.Launcher` that puts workers on Ray."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nemo_rl_lite.driver.policy import Workers
from nemo_rl_lite.driver.run import StartWorkers
from nemo_rl_lite.driver.tracking.console import say
from nemo_rl_lite.launch.ray.cluster import connected
from nemo_rl_lite.planning.plan import Plan


@contextmanager
def on_ray(
    plan: Plan, log_folder: Path, head_ip: str | None = None, invite: Callable[[str], None] | None = None
) -> Iterator[StartWorkers]:
    """For other nodes to join, give this node's `head_ip`. `invite` is then told the cluster's address."""
    with connected(plan, head_ip) as cluster:
        from nemo_rl_lite.launch.ray.workers import RayWorkers

        @contextmanager
        def start_workers(model_folder: Path) -> Iterator[Workers]:
            with RayWorkers(plan, cluster, log_folder, say) as workers:
                workers.build(model_folder)
                yield workers

        if invite:
            invite(cluster.address)
        yield start_workers
