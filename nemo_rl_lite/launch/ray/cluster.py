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

from nemo_rl_lite.driver.stop_requests import SIGNALS
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.launch.ray import compat
from nemo_rl_lite.launch.ray.janitor import Janitor
from nemo_rl_lite.planning.plan import Plan

QUIET_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it prints a native stack on SIGTERM, and aborts on a second one
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or else `uv run` makes Ray copy the project and build a second environment
}
QUICK_RETRIES = {
    "RAY_raylet_client_connect_timeout_milliseconds": "50",
    "RAY_raylet_client_num_connect_attempts": "200",
}
"""A raylet that tries its object store too early would wait a second. As by default, it gives up after 10 s."""


@dataclass(frozen=True)
class RayCluster:
    """The cluster that this process is connected to."""

    address: str
    scratch: Path | None
    """The head node's temporary folder. None unless we started the cluster."""


def existing_address(plan: Plan, head_ip: str | None) -> str | None:
    """Returns the address of the user's own cluster, or None if we are to start one."""
    if head_ip or plan.settings.cluster.launcher != "ray":
        return None
    return os.environ.get("RAY_ADDRESS")


@contextmanager
def connected(plan: Plan, head_ip: str | None = None) -> Iterator[RayCluster]:
    """Connects to a cluster. Ray must not have been imported before. With `head_ip`, other nodes can join it."""
    _quieten_ray()
    address = existing_address(plan, head_ip)
    if address:
        with _existing(address, plan):
            yield RayCluster(address, None)
    else:
        with Janitor() as janitor, _embedded(plan, janitor, head_ip) as address:
            yield RayCluster(address, janitor.folder)


@contextmanager
def joined(address: str, node_ip: str, workers: int, device: str) -> Iterator[None]:
    """Makes this machine a node of the cluster that `connected` has started on another. Needs its RAY_AUTH_TOKEN."""
    _quieten_ray()
    os.environ["RAY_AUTH_MODE"] = "token"
    with Janitor() as janitor:
        gpus = workers if device == "cuda" else 0
        with _starting_node(janitor):
            node = compat.start_worker_node(address, node_ip, janitor.folder, num_cpus=workers, num_gpus=gpus)
        try:
            yield
        finally:
            compat.stop_worker_node(node)


def count_devices(plan: Plan) -> int:
    """Returns the cluster's number of GPUs, or of CPUs if the plan runs on those."""
    with connected(plan):
        import ray

        return int(ray.cluster_resources().get("GPU" if plan.device == "cuda" else "CPU", 0))


def _quieten_ray() -> None:
    os.environ.update(QUIET_ENVIRONMENT)
    warnings.filterwarnings("ignore", module=r"ray\b")  # `catch_warnings` is not safe beside another thread


@contextmanager
def _starting_node(janitor: Janitor) -> Iterator[None]:
    """A Ray node started within reaches nothing outside the cluster, and is the janitor's to clean up."""
    if os.environ.keys().isdisjoint(QUICK_RETRIES):
        os.environ.update(QUICK_RETRIES)
    # Its processes must never see the signals that ask the driver to save, which it needs them for.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        with (
            janitor.adopting(),
            compat.without_dashboard(),
            compat.without_monitors(),
            compat.without_sigterm_handler(),
        ):
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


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

    if ray.is_initialized() or bool(head_ip) != compat.allows_other_nodes():
        raise UserError(
            "Ray was imported first, and would now listen on the network. Import it later, or set RAY_ADDRESS."
        )
    with _starting_node(janitor):
        address = compat.start_head_node(
            janitor.folder,
            head_ip,
            num_cpus=plan.workers_per_node,
            num_gpus=plan.workers_per_node if plan.device == "cuda" else 0,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
    try:
        yield address
    finally:
        compat.stop_head_node()


@contextmanager
def _existing(address: str, plan: Plan) -> Iterator[None]:
    import ray

    was_connected = ray.is_initialized()
    try:
        with compat.without_sigterm_handler():
            ray.init(address=address, ignore_reinit_error=True, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UserError(f"RAY_ADDRESS={address} gives no Ray cluster: {error}") from None
    try:
        if plan.settings.cluster.device == "auto" and plan.device == "cpu" and ray.cluster_resources().get("GPU"):
            raise UserError("The cluster has GPUs and this node none. Set cluster.device and cluster.gpus_per_node.")
        yield
    finally:
        if not was_connected:
            ray.shutdown()
