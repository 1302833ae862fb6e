"""Connects to the Ray cluster at `RAY_ADDRESS`, or starts a private one that reaches nothing outside this machine."""

import logging
import os
import secrets
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from nemo_rl_lite.driver.stop_requests import SIGNALS
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.launch.ray.janitor import Janitor
from nemo_rl_lite.planning.plan import Plan

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it prints a native stack on SIGTERM, and aborts on a second one
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or else `uv run` makes Ray copy the project and build a second environment
}


@dataclass(frozen=True)
class RayCluster:
    address: str
    scratch: Path | None
    """Set if the cluster is our own."""


@contextmanager
def connected(plan: Plan, head_ip: str | None = None) -> Iterator[RayCluster]:
    """With `head_ip`, starts a cluster that other nodes can join. Ray must not have been imported before."""
    os.environ.update(QUIET)
    if (address := os.environ.get("RAY_ADDRESS")) and not head_ip and plan.settings.cluster.launcher == "ray":
        with _existing(address, plan):
            yield RayCluster(address, None)
    else:
        with Janitor() as janitor, _embedded(plan, janitor, head_ip) as address:
            yield RayCluster(address, janitor.folder)


@contextmanager
def quiet_start() -> Iterator[None]:
    """For the start of a Ray node that reaches nothing outside the cluster."""
    # Its processes must never see the signals that ask the driver to save, which it needs them for.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        with (
            # The API server asks cloud metadata addresses, even with the dashboard and usage reports off.
            patch("ray._private.node.Node.start_api_server"),
            # Without its optional packages, the node's agent starts sooner and serves no metrics.
            patch("ray._private.utils.get_dashboard_dependency_error", ImportError),
            _own_handlers(),
        ):
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


@contextmanager
def joined(address: str, own_ip: str, workers: int, device: str) -> Iterator[None]:
    """Makes this machine a node of the cluster that `connected` has started on another. Needs its RAY_AUTH_TOKEN."""
    os.environ.update(QUIET, RAY_AUTH_MODE="token")
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    with Janitor() as janitor:
        ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}  # any that are free
        place = {"gcs_address": address, "node_ip_address": own_ip, "temp_dir": str(janitor.folder)}
        with janitor.adopting(), quiet_start(), warnings.catch_warnings(action="ignore"):
            options = RayParams(**place, **ports, **_resources(workers, device), include_log_monitor=False)
            node = Node(options, head=False, shutdown_at_exit=False)
        try:
            yield
        finally:
            node.kill_all_processes(check_alive=False, wait=True)


def _resources(workers: int, device: str) -> dict[str, int]:
    return {"num_cpus": workers, "num_gpus": workers if device == "cuda" else 0}


@contextmanager
def _embedded(plan: Plan, janitor: Janitor, head_ip: str | None) -> Iterator[str]:
    os.environ.pop("RAY_ADDRESS", None)
    os.environ["RAY_AUTH_MODE"] = "token"
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    # Ray would give its workers the least priority, and on a busy machine they would starve.
    os.environ.setdefault("RAY_worker_niceness", "0")
    if not head_ip:  # binds to loopback; otherwise Ray finds its own address by way of a public one
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    if ray.is_initialized() or bool(head_ip) != ray._private.ray_constants.ENABLE_RAY_CLUSTER:
        raise UserError(
            "Ray was imported first, and would now listen on the network. Import it later, or set RAY_ADDRESS."
        )
    with janitor.adopting(), quiet_start(), warnings.catch_warnings(action="ignore"):
        context = ray.init(
            address="local",
            **_resources(plan.workers_per_node, plan.device),
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=str(janitor.folder),
            **({"_node_ip_address": head_ip} if head_ip else {}),
        )
    node = ray._private.worker._global_node
    try:
        yield context.address_info["gcs_address"]
    finally:
        # They are deaf to the polite signal, for which Ray would wait a second each.
        end_all = node.kill_all_processes
        with patch.object(node, "kill_all_processes", lambda **_: end_all(check_alive=False, wait=True)):
            ray.shutdown()


@contextmanager
def _existing(address: str, plan: Plan) -> Iterator[None]:
    import ray

    ours = not ray.is_initialized()
    try:
        with _own_handlers(), warnings.catch_warnings(action="ignore"):
            ray.init(address=address, ignore_reinit_error=True, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UserError(f"RAY_ADDRESS={address} gives no Ray cluster: {error}") from None
    try:
        if plan.settings.cluster.device == "auto" and plan.device == "cpu" and ray.cluster_resources().get("GPU"):
            raise UserError("The cluster has GPUs and this node none. Set cluster.device and cluster.gpus_per_node.")
        yield
    finally:
        if ours:
            ray.shutdown()


@contextmanager
def _own_handlers() -> Iterator[None]:
    """Ray would make SIGTERM end the driver at once."""
    with patch("ray._private.utils.set_sigterm_handler"):
        yield
