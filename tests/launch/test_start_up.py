"""Ray starts while the data is prepared, and a run that ends before its first step leaves nothing behind."""

import os
import signal
import time
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import Mock

import pytest

from nemo_rl_lite.driver import launcher
from nemo_rl_lite.driver.run import run
from nemo_rl_lite.errors import Stopped, UserError
from nemo_rl_lite.launch.ray.launcher import on_ray
from tests.jobs import SFT
from tests.launch.running import Running, wait_until, with_fault


@pytest.fixture
def bad_job(job, tmp_path):
    rows = tmp_path / "bad.jsonl"
    rows.write_text(f"{job.rows.read_text()}{{not JSON\n")
    return replace(job, rows=rows)


def test_ray_starts_while_the_data_is_prepared_and_a_data_error_ends_it(bad_job, hold, ray_folders):
    with Running(bad_job, with_fault("slow_data", bad_job, SFT)) as running:
        wait_until(lambda: running.has_process("gcs_server"), 60)
        hold.unlink()
        _, errors = running.end(status=2, seconds=60)
    assert "bad.jsonl" in errors
    assert "Traceback" not in errors
    assert not ray_folders()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_while_ray_starts_and_the_data_is_prepared_ends_both(job, hold, ray_folders, name):
    with Running(job, with_fault("slow_data", job, SFT), process_group=0) as running:
        wait_until(lambda: running.has_process("gcs_server"), 60)
        os.killpg(running.driver.pid, signal.Signals[name])
        _, errors = running.end(status=1, seconds=30)
    assert errors == "Interrupted.\n"
    assert not ray_folders()


def test_a_kill_while_ray_starts_leaves_no_process(job):
    with Running(job, job.command(SFT)) as running:
        wait_until(lambda: running.has_process("agent.py"))
        time.sleep(1.2)
        running.processes()
        running.driver.kill()
        running.end(status=-signal.SIGKILL)


def test_ctrl_c_while_the_driver_waits_for_ray_builds_no_worker(job):
    start_workers = Mock()
    usual_handler = signal.getsignal(signal.SIGINT)

    @contextmanager
    def interrupted_launcher(plan, log_folder):
        wait_until(lambda: signal.getsignal(signal.SIGINT) is not usual_handler)
        os.kill(os.getpid(), signal.SIGINT)
        yield start_workers

    with pytest.raises(Stopped, match="before any step, on SIGINT"):
        run(job.plan(SFT), interrupted_launcher)
    start_workers.assert_not_called()


def test_a_data_error_that_shows_at_once_starts_no_ray(bad_job, monkeypatch):
    monkeypatch.setattr(launcher, "DELAY_SECONDS", 60)
    unused_launcher = Mock()
    with pytest.raises(UserError, match=r"bad\.jsonl"):
        run(bad_job.plan(SFT), unused_launcher)
    unused_launcher.assert_not_called()


def test_an_existing_cluster_is_not_contacted_until_workers_are_wanted(job, tmp_path, monkeypatch):
    plan = job.plan(SFT)
    monkeypatch.setenv("RAY_ADDRESS", "unused")
    monkeypatch.setattr("nemo_rl_lite.launch.ray.launcher.connected", Mock(side_effect=ConnectionError))
    with on_ray(plan, tmp_path) as start_workers, pytest.raises(ConnectionError), start_workers(job.model):
        pass
