"""The private names of Ray in `compat.py` exist, and take the arguments that we give them. Starts no cluster."""

import inspect
import json
import re
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import pytest

import nemo_rl_lite
from nemo_rl_lite.launch.ray import compat
from tests.jobs import finished


def test_importing_compat_leaves_ray_unimported():
    check = f"import sys, {compat.__name__} as compat; compat.job_has_working_dir(); sys.exit('ray' in sys.modules)"
    finished([sys.executable, "-c", check])


def test_no_other_module_uses_a_private_name_of_ray():
    private = re.compile(r"\bray\._|_internal_kv|RAY_JOB_CONFIG|\b_temp_dir\b|\b_node_ip_address\b")
    sources = Path(nemo_rl_lite.__file__).parent.rglob("*.py")
    assert [file for file in sources if private.search(file.read_text())] == [Path(compat.__file__)]


def test_a_submitted_jobs_working_dir_is_read_from_the_variable_that_ray_sets(monkeypatch):
    from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR

    monkeypatch.delenv(RAY_JOB_CONFIG_JSON_ENV_VAR, raising=False)
    assert not compat.job_has_working_dir()
    monkeypatch.setenv(RAY_JOB_CONFIG_JSON_ENV_VAR, json.dumps({"runtime_env": {"working_dir": "gcs://a.zip"}}))
    assert compat.job_has_working_dir()


def test_ray_takes_its_loopback_switch_from_the_variable_that_we_set():
    from ray._private import ray_constants

    assert ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR == "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
    assert isinstance(compat.allows_other_nodes(), bool)


@pytest.mark.parametrize("option", ["_temp_dir", "_node_ip_address"])
def test_ray_init_takes_the_private_option_with_none_as_its_default(option):
    import ray

    assert f'kwargs.pop("{option}", None)' in inspect.getsource(ray.init)


def test_the_head_node_is_killed_without_a_grace_period():
    import ray
    from ray._private.node import Node

    assert "_global_node.kill_all_processes(" in inspect.getsource(ray.shutdown)
    kill_all = Mock()
    node = Mock(kill_all_processes=kill_all)
    with (
        patch("ray._private.worker._global_node", node),
        patch("ray.shutdown", lambda: node.kill_all_processes(allow_graceful=True)),
    ):
        compat.stop_head_node()
    call = inspect.signature(Node.kill_all_processes).bind(node, **kill_all.call_args.kwargs)
    call.apply_defaults()
    assert call.arguments["wait"]
    assert not call.arguments["allow_graceful"]


def test_a_worker_node_takes_our_arguments(tmp_path):
    with patch("ray._private.node.Node", autospec=True), patch("ray._private.parameter.RayParams", autospec=True):
        node = compat.start_worker_node("127.0.0.1:1", "127.0.0.1", tmp_path, num_cpus=1, num_gpus=0)
        compat.stop_worker_node(node)
    node.kill_all_processes.assert_called_once()


def test_ray_calls_the_patched_functions_by_the_names_that_are_patched():
    import ray
    from ray._private import node, services, utils

    assert "self.start_api_server(" in inspect.getsource(node.Node.start_head_processes)
    assert "self.start_monitor(" in inspect.getsource(node.Node.start_head_processes)
    assert "self.start_log_monitor(" in inspect.getsource(node.Node.start_ray_processes)
    assert "utils.get_dashboard_dependency_error()" in inspect.getsource(services.start_raylet)
    assert "utils.set_sigterm_handler(" in inspect.getsource(ray.init)
    assert "utils.set_sigterm_handler(" in inspect.getsource(node)
    with compat.without_dashboard(), compat.without_monitors(), compat.without_sigterm_handler():
        assert isinstance(node.Node.start_api_server, Mock)
        assert isinstance(node.Node.start_monitor, Mock)
        assert isinstance(node.Node.start_log_monitor, Mock)
        assert isinstance(utils.get_dashboard_dependency_error(), ImportError)
        assert isinstance(utils.set_sigterm_handler, Mock)


def test_the_key_value_store_takes_our_arguments():
    store = "ray.experimental.internal_kv._internal_kv"
    with patch(f"{store}_put", autospec=True) as put:
        compat.kv_put("key", "value")
    with patch(f"{store}_get", autospec=True) as get:
        compat.kv_get("key")
    with patch(f"{store}_del", autospec=True) as delete:
        compat.kv_delete("key")
    assert put.called
    assert get.called
    assert delete.called
    assert inspect.signature(put).parameters["overwrite"].default is True
