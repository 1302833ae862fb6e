"""The real command on its own Ray cluster. Holds R4, R5 and R6."""

import ipaddress
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from select import select

import psutil
import pytest

from tests.jobs import SFT, assert_same_run
from tests.launch.running import AWKWARD, HELD, Running, wait_until

FAULTY = [sys.executable, str(Path(__file__).with_name("faulty.py"))]
ENDLESS = {"sft": SFT | {"sft.max_num_steps": 10**6}, "grpo": HELD | {"grpo.max_num_steps": 10**6}}


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def test_r5_r6_two_jobs_on_one_node_are_apart_quiet_and_on_loopback(job, unbroken, hold, tmp_path):
    temporary = tmp_path / ("t" * max(1, 89 - len(str(tmp_path))))
    temporary.mkdir()
    first, second, environment = job.named("first"), job.named(AWKWARD), os.environ | {"TMPDIR": str(temporary)}
    with (
        Running(first, first.command(HELD), env=environment) as early,
        Running(second, second.command(HELD, tp=2, sp=True), env=environment) as late,
    ):
        early.reach(2)
        late.reach(2)
        sockets = [one for process in (late.driver, *late.processes()) for one in process.net_connections()]
        assert sockets and all(is_loopback(end) for one in sockets for end in (one.laddr, one.raddr) if end)
        early.driver.send_signal(signal.SIGKILL)
        early.end(status=-signal.SIGKILL)
        hold.unlink()
        output, errors = late.end()
    assert errors == "" and len(output.splitlines()) < 20 and "step 5/5  reward" in output
    assert_same_run(second, unbroken)
    assert not (tmp_path / "ran").exists()


def test_a_kill_while_ray_starts_leaves_no_process(job):
    def has_agents():
        with suppress(psutil.Error):
            return any("agent.py" in " ".join(process.cmdline()) for process in running.processes())

    with Running(job, job.command(SFT)) as running:
        wait_until(has_agents)
        time.sleep(1.2)
        running.processes()
        running.driver.kill()
        running.end(status=-signal.SIGKILL)


def test_ctrl_c_to_all_of_its_processes_saves_and_leaves_nothing(job, hold):
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as temporary,
        Running(job, job.command(HELD), env=os.environ | {"TMPDIR": temporary}, process_group=0) as running,
    ):
        running.reach(2)
        os.killpg(running.driver.pid, signal.SIGINT)
        hold.unlink()
        assert "on SIGINT. The same command goes on" in running.end(status=1)[1]
        assert not list(Path(temporary).glob("nrl*"))
    assert job.checkpoints() == [f"step_{len(job.lines())}"]


def test_w3_a_hail_of_sigterms_saves_and_gives_one_line(job, hold):
    with Running(job, job.command(HELD), process_group=0) as running:
        running.reach(2)
        running.driver.terminate()  # as `timeout` does, and then the whole group
        hold.unlink()
        while running.driver.poll() is None:
            os.killpg(running.driver.pid, signal.SIGTERM)
            time.sleep(0.002)
        [line] = running.end(status=1)[1].splitlines()
    assert line == f"Stopped after step {len(job.lines())} of 5, on SIGTERM. The same command goes on from there."
    assert job.checkpoints() == [f"step_{len(job.lines())}"]


def test_w4_a_checkpoint_that_is_slow_to_write_is_no_hang(job):
    with Running(job, [*FAULTY, "crawl", *job.arguments(SFT, {"cluster.hang_timeout_seconds": 9})]) as running:
        running.end()
    state, seal = (job.folder / "checkpoints/step_2" / name for name in ("checkpoint.json", "checksums.json"))
    assert seal.stat().st_mtime - state.stat().st_mtime > 15


@pytest.mark.parametrize("name", ENDLESS)
def test_r4_the_first_real_error_shows_at_once_and_so_does_a_kill(job, name):
    with Running(job, [*FAULTY, "raise", *job.arguments(ENDLESS[name], {"cluster.max_restarts": 1}, cp=2)]) as running:
        running.reach(1)
        assert select([running.driver.stderr], [], [], 30)[0]
        running.reach(3)
        running.worker(1).kill()
        errors = running.end(status=1, seconds=30)[1]
    assert errors.startswith("Warning: Worker 1 failed in train_step")
    assert "ZeroDivisionError: the first error" in errors and errors.splitlines()[-1].startswith("Worker 1 died")
    assert "gloo" not in errors


def test_a_hung_worker_is_named_and_a_restart_ends_equal_to_an_unbroken_run(job, unbroken):
    patience = {"cluster.hang_timeout_seconds": 12, "cluster.max_restarts": 1, "checkpointing.save_period": 1}
    with Running(job, [*FAULTY, "hang", *job.arguments(HELD, patience, cp=2)]) as running:
        running.reach(1)
        output, errors = running.end()
    assert "Worker 1 is at" in errors and "time.sleep" in errors and "Resuming from" in output
    assert_same_run(job, unbroken)


def test_out_of_memory_names_the_setting_to_lower(job):
    import torch

    from nemo_rl_lite.errors import RunError
    from nemo_rl_lite.launch.ray.actor import Actor

    actor = Actor()
    actor.plan, actor.rank = job.plan(SFT), 0
    with pytest.raises(
        RunError, match=r"out of memory in train_step\. Try policy\.sequence_packing\.train_mb_tokens=512"
    ):
        actor._guarded("train_step", torch.empty, 2**58)
