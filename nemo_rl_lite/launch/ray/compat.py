"""Every private name of Ray that we use or patch. `tests/launch/test_compat.py` checks each against the installed Ray.

Ray reads its environment variables when it is first imported, so each function imports it only when called.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""Set by Ray's job server for a submitted job's driver."""


def job_has_working_dir() -> bool:
    """Returns whether this is a submitted job that runs in an uploaded copy of its folder. Does not import Ray."""
    job_config = json.loads(os.environ.get(JOB_CONFIG_VARIABLE, "{}"))
    return bool(job_config.get("runtime_env", {}).get("working_dir"))


def allows_other_nodes() -> bool:
    """Returns False if Ray, going by the environment in which it was imported, will bind to loopback."""
    from ray._private import ray_constants

    return ray_constants.ENABLE_RAY_CLUSTER


def start_head_node(tmp_dir: Path, node_ip: str | None, **options: Any) -> str:
    """Starts a cluster, connects to it and returns its address. `options` are public arguments of `ray.init`."""
    import ray

    context = ray.init(address="local", _temp_dir=str(tmp_dir), _node_ip_address=node_ip, **options)
    return context.address_info["gcs_address"]


def stop_head_node() -> None:
    """Disconnects, and kills the head node's processes. `ray.shutdown` would give each a second to heed SIGTERM."""
    import ray

    node = ray._private.worker._global_node
    kill_all = node.kill_all_processes
    with patch.object(node, "kill_all_processes", lambda **_: kill_all(check_alive=False, wait=True)):
        ray.shutdown()


def start_worker_node(address: str, node_ip: str, tmp_dir: Path, num_cpus: int, num_gpus: int) -> Any:
    """Joins the cluster at `address` on any free ports, as `ray start --address` would. Returns Ray's `Node`."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    options = RayParams(
        gcs_address=address,
        node_ip_address=node_ip,
        temp_dir=str(tmp_dir),
        num_cpus=num_cpus,
        num_gpus=num_gpus,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        include_log_monitor=False,
    )
    return Node(options, head=False, shutdown_at_exit=False)


def stop_worker_node(node: Any) -> None:
    node.kill_all_processes(check_alive=False, wait=True)


@contextmanager
def without_dashboard() -> Iterator[None]:
    """A node started within has no API server, and its agent serves no metrics."""
    with (
        # The API server asks cloud metadata addresses, even with the dashboard and usage reports off.
        patch("ray._private.node.Node.start_api_server"),
        # Without its optional packages, the node's agent starts sooner.
        patch("ray._private.utils.get_dashboard_dependency_error", ImportError),
    ):
        yield


@contextmanager
def without_monitors() -> Iterator[None]:
    """A node started within has neither the autoscaler's process nor the one that sends workers' output to drivers."""
    with patch("ray._private.node.Node.start_monitor"), patch("ray._private.node.Node.start_log_monitor"):
        yield


@contextmanager
def without_sigterm_handler() -> Iterator[None]:
    """Keeps Ray from installing its handler, which would end the driver at once."""
    with patch("ray._private.utils.set_sigterm_handler"):
        yield


def kv_put(key: str, value: str) -> None:
    """Writes to the cluster's key-value store, which a thread can reach while its actor is busy."""
    from ray.experimental.internal_kv import _internal_kv_put

    _internal_kv_put(key, value)


def kv_get(key: str) -> bytes | None:
    from ray.experimental.internal_kv import _internal_kv_get

    return _internal_kv_get(key)


def kv_delete(key: str) -> None:
    from ray.experimental.internal_kv import _internal_kv_del

    _internal_kv_del(key)
