"""The real command on its own Ray cluster."""

import ipaddress
import os
import signal
import time
from select import select

import pytest

from tests.jobs import SFT, assert_same_run
from tests.launch.faulty import HANG_TIMEOUT, SAVE_SECONDS
from tests.launch.running import AWKWARD, HELD, Running, with_fault


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def test_two_jobs_on_one_node_are_apart_quiet_and_on_loopback(job, unbroken, hold, tmp_path):
    temporary = tmp_path / ("t" * max(1, 89 - len(str(tmp_path))))
    temporary.mkdir()
    environment = os.environ | {"TMPDIR": str(temporary)}  # too long for a socket's path
    first = job.named("first")
    second = job.named(AWKWARD)
    with (
        Running(first, first.command(HELD), env=environment) as early,
        Running(second, second.command(HELD, tp=2, sp=True), env=environment) as late,
    ):
        early.reach(2)
        late.reach(2)
        sockets = [one for process in (late.driver, *late.processes()) for one in process.net_connections()]
        assert sockets
        assert all(is_loopback(end) for one in sockets for end in (one.laddr, one.raddr) if end)
        early.driver.send_signal(signal.SIGKILL)
        early.end(status=-signal.SIGKILL)
        hold.unlink()
        output, errors = late.end()
    assert errors == ""
    assert len(output.splitlines()) < 20
    assert "step 5/5  reward" in output
    assert_same_run(second, unbroken)
    assert not (tmp_path / "ran").exists()


def test_ctrl_c_to_all_processes_saves_and_leaves_nothing_and_a_slow_save_is_no_hang(job, hold, ray_folders):
    with Running(job, with_fault("slow_save", job, HELD, HANG_TIMEOUT), process_group=0) as running:
        running.reach(2)
        os.killpg(running.driver.pid, signal.SIGINT)
        hold.unlink()
        _, errors = running.end(status=1)
    assert "on SIGINT. The same command goes on" in errors
    assert not ray_folders()
    checkpoint = job.folder / "checkpoints" / f"step_{len(job.lines())}"
    assert job.checkpoints() == [checkpoint.name]
    began = (checkpoint / "checkpoint.json").stat().st_mtime
    ended = (checkpoint / "checksums.json").stat().st_mtime
    assert ended - began > SAVE_SECONDS - 0.5


def test_repeated_sigterms_save_and_give_one_line(job, hold):
    with Running(job, job.command(HELD), process_group=0) as running:
        running.reach(2)
        running.driver.terminate()  # as `timeout` does, and then the whole group
        hold.unlink()
        while running.driver.poll() is None:
            os.killpg(running.driver.pid, signal.SIGTERM)
            time.sleep(0.002)
        _, errors = running.end(status=1)
    [line] = errors.splitlines()
    assert line == f"Stopped after step {len(job.lines())} of 5, on SIGTERM. The same command goes on from there."
    assert job.checkpoints() == [f"step_{len(job.lines())}"]


@pytest.mark.parametrize(
    "endless",
    [
        pytest.param(SFT | {"sft.max_num_steps": 10**6}, id="sft"),
        pytest.param(HELD | {"grpo.max_num_steps": 10**6}, id="grpo", marks=pytest.mark.exhaustive),
    ],
)
def test_the_first_real_error_shows_at_once_and_so_does_a_kill(job, endless):
    with Running(job, with_fault("raise", job, endless, {"cluster.max_restarts": 1}, cp=2)) as running:
        running.reach(1)
        readable, _, _ = select([running.driver.stderr], [], [], 30)
        assert readable
        running.reach(3)
        running.worker(1).kill()
        _, errors = running.end(status=1, seconds=30)
    assert errors.startswith("Warning: Worker 1 failed in train_step")
    assert "ZeroDivisionError: the first error" in errors
    assert errors.splitlines()[-1].startswith("Worker 1 died")
    assert "gloo" not in errors


def test_a_hung_worker_is_named_and_a_restart_ends_equal_to_an_unbroken_run(job, unbroken):
    restart = {"cluster.max_restarts": 1, "checkpointing.save_period": 1}
    with Running(job, with_fault("hang", job, HELD, HANG_TIMEOUT, restart, cp=2)) as running:
        running.reach(1)
        output, errors = running.end()
    assert "Worker 1 is at" in errors
    assert "time.sleep" in errors
    assert "Resuming from" in output
    assert_same_run(job, unbroken)


def test_out_of_memory_names_the_setting_to_lower(job):
    import torch

    from nemo_rl_lite.errors import RunError
    from nemo_rl_lite.launch.ray.actor import Actor

    actor = Actor()
    actor.plan = job.plan(SFT)
    actor.title = "Worker 0"
    advice = r"out of memory in train_step\. Try policy\.sequence_packing\.train_mb_tokens=512"
    with pytest.raises(RunError, match=advice):
        actor._guarded("train_step", torch.empty, 2**58)
