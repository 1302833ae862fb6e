"""A real Slurm of two nodes, and a real Ray job server, in namespaces that have no route out."""

import os
import re
import secrets
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from nemo_rl_lite.driver.tracking import lines
from tests.jobs import DTENSOR, GRPO, REWARDS, ROOT, SFT, apart, assert_same_run, finished
from tests.launch.running import AWKWARD, HELD, wait_until, writer_of
from tests.rollouts import playing

pytestmark = [
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("slurmctld"), reason="It needs root and Slurm."),
    pytest.mark.xdist_group("slurm"),
]
ON_SLURM = {"cluster": "slurm"}


@pytest.fixture(scope="module")
def login_node(tmp_path_factory):
    """Starts the cluster. Gives what to put before a command to run it on the login node, and the cluster's folder."""
    folder = tmp_path_factory.mktemp("slurm")
    script = [Path(__file__).with_name("slurm_cluster.sh"), folder, "sh", "-c", "echo up; exec sleep infinity"]
    cluster = psutil.Popen(script, stdout=subprocess.PIPE)
    try:
        assert cluster.stdout.readline() == b"up\n"
        inside = cluster.children()[0].children()[0].pid
        yield ["nsenter", f"--target={inside}", "--net", "--uts", "--mount", "--pid", "--wd=."], folder
    finally:
        cluster.terminate()
        cluster.wait()


@pytest.fixture
def login(login_node):
    """A function that runs a command on the login node, and returns all of its output."""
    enter, folder = login_node

    def run(*command, status=0, **variables):
        environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), **variables}
        result = finished([*enter, *map(str, command)], status, env=environment)
        return result.stdout + result.stderr

    return run


def submit(login, job, *settings, **short):
    """Returns the Slurm job's number and its log."""
    found = re.search(r"Submitted job (\d+). Its log is (.*)", login(*job.command(ON_SLURM, *settings, **short)))
    return found[1], Path(found[2])


def wait_for_state(login, number, *states):
    """Returns `scontrol`'s account of the job, once it is in one of these states or has ended."""

    def shown():
        text = login("scontrol", "show", "job", number)
        return re.search(rf"JobState=({'|'.join(states)}|FAILED|COMPLETED)\b", text) and text

    return wait_until(shown, pause=0.2)


def test_cp_2_across_nodes_is_signalled_requeues_and_ends_equal_to_one_unbroken_rank(login, job, unbroken, hold):
    job = job.named(AWKWARD)
    two_nodes = {"cluster.num_nodes": 2, "cluster.slurm.time": "30", "env.on_all_nodes": True}
    number, log = submit(login, job, HELD, two_nodes, cp=2)
    wait_until(lambda: len(job.lines()) == 2 or "Traceback" in (log.read_text() if log.exists() else ""))
    assert "is queued or running" in login(*job.command(ON_SLURM, HELD), status=2)
    login("scancel", "--batch", "--signal=USR1", number)
    stop_file = job.folder / "STOP"
    request = wait_until(lambda: stop_file.exists() and stop_file.read_text(), 10)
    hold.unlink()
    assert "Restarts=1" in wait_for_state(login, number, "PENDING"), log.read_text()
    stop_file.write_text(request)  # as when the signal of the requeue comes while the script ends
    # Slurm refuses a start within the second in which it revoked the first run's credential.
    login("scontrol", "update", f"job={number}", "StartTime=now+2")
    assert "ExitCode=0:0" in wait_for_state(login, number, "COMPLETED"), log.read_text()
    assert "Resuming from" in log.read_text()
    assert not Path("ran").exists()
    assert_same_run(job, unbroken)
    assert len(list(hold.parent.glob("scored_on_n[12]"))) == 2


def test_a_sampler_on_another_node_is_killed_and_replaced_and_the_run_equals_the_colocated_one(
    login, job, unbroken, hold
):
    number, log = submit(login, job, HELD, apart(per_node=None, nodes=1), {"cluster.num_nodes": 2})
    wait_until(lambda: len(job.lines()) == 2 or "Traceback" in (log.read_text() if log.exists() else ""))
    processes = psutil.Process().children(recursive=True)
    trainer, sampler = (
        writer_of(job.folder / "logs" / name, processes) for name in ("worker_0.log", "sampler_0_0.log")
    )
    assert os.readlink(f"/proc/{trainer.pid}/ns/net") != os.readlink(f"/proc/{sampler.pid}/ns/net")
    sampler.kill()
    hold.unlink()
    assert "ExitCode=0:0" in wait_for_state(login, number, "COMPLETED"), log.read_text()
    assert "Sampler 0's worker 0 died" in log.read_text()
    assert sum(line["perf/sampler_restarts"] for line in job.lines()) == 1
    assert_same_run(job, unbroken)


@pytest.mark.exhaustive
def test_tp_2_training_on_one_node_and_tp_1_sampling_on_another_give_the_colocated_run(login, job, baseline):
    number, log = submit(login, job, GRPO, apart(per_node=None, nodes=1), {"cluster.num_nodes": 2}, tp=2)
    assert "ExitCode=0:0" in wait_for_state(login, number, "COMPLETED"), log.read_text()
    assert "2 x (DP 1 x CP 1 x TP 1)" in log.read_text()
    assert_same_run(job, baseline(GRPO))


@pytest.mark.exhaustive
def test_episodes_are_spread_over_two_nodes_and_give_the_same_run(login, job, baseline, tmp_path):
    settings = playing("Echo", length=256)
    events = tmp_path / "events.jsonl"
    number, log = submit(login, job, settings, {"cluster.num_nodes": 2, "env.environment_kwargs.log": str(events)})
    assert "ExitCode=0:0" in wait_for_state(login, number, "COMPLETED"), log.read_text()
    assert Counter(event["host"] for event in lines.read(events)) == {"n1": 6, "n2": 6}
    assert_same_run(job, baseline(settings))


@pytest.mark.exhaustive
def test_the_dtensor_backend_shards_across_two_nodes_and_gives_the_same_run(login, job, baseline):
    number, log = submit(login, job, GRPO, DTENSOR, {"cluster.num_nodes": 2})
    assert "ExitCode=0:0" in wait_for_state(login, number, "COMPLETED"), log.read_text()
    assert_same_run(job, baseline(GRPO))


def test_a_sweep_is_one_job_for_each_point_and_a_failing_job_has_a_failing_status(login, job):
    rewards = {"env.rewards": f"['{REWARDS}:broken'],[length]"}
    output = login(*job.command(ON_SLURM, HELD, rewards), "-m", status=1)
    numbers = re.findall(r"^Job (\d+):", output, re.MULTILINE)
    bad, good = [login("scontrol", "show", "job", number) for number in numbers]
    assert "JobState=FAILED" in bad
    assert "ExitCode=1:0" in bad
    assert "JobState=COMPLETED" in good
    assert "the grader's key" in output
    assert "1 of 2 points did not finish" in output


def test_inside_an_allocation_it_uses_that_and_checks_that_output_dir_is_shared(login, job):
    output = login("salloc", "--nodes=2", *job.command(ON_SLURM, SFT, {"output_dir": "/run/node/out"}), status=2)
    assert "n1 does not see /run/node/out" in output


def test_a_dry_run_prints_the_script(login, job):
    options = {"cluster.slurm.sbatch_options": ["--comment=a b"], "cluster.slurm.container_image": "our/image:1"}
    output = login(*job.command(ON_SLURM, SFT, options, dry_run=True))
    assert "#SBATCH '--comment=a b'" in output
    assert "--container-image=our/image:1" in output
    assert not (job.folder / "slurm").exists()


def test_a_ray_job_runs_and_refuses_a_folder_that_would_vanish_or_a_full_cluster(
    login, job, unbroken, tmp_path, monkeypatch
):
    project = tmp_path / "project"
    job = job.named(AWKWARD)
    for name in ("nemo_rl_lite", "configs"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("train.py", ".rayignore"):
        shutil.copy(ROOT / name, project)
    (project / ".env").write_text("SECRET=1")
    (tmp_path / "ray_bootstrap_config.yaml").touch()  # with it, the API server asks no cloud metadata address
    monkeypatch.chdir(project)
    ray = Path(sys.executable).with_name("ray")
    temporary = "/run/node/ray"
    quiet = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}
    quiet |= {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    quiet["RAY_AUTH_TOKEN"] = secrets.token_hex(16)
    # It ends with the namespace.
    login("sh", "-c", f'"$0" start --head --num-cpus=2 --temp-dir={temporary} >"$HOME/head.log" 2>&1', ray, **quiet)
    ray_job = [ray, "job", "submit", "--address=http://127.0.0.1:8265", "--working-dir", ".", "--", sys.executable]
    too_large = job.named("too_large").arguments(SFT, {"cluster.wait_timeout_seconds": 6}, workers=3)
    with ThreadPoolExecutor() as threads:
        done = threads.submit(login, *ray_job, "train.py", *job.arguments(HELD), **quiet)
        refused = threads.submit(login, *ray_job, "train.py", *job.arguments(HELD, output_dir="out"), status=1, **quiet)
        waited = threads.submit(login, *ray_job, "train.py", *too_large, status=1, **quiet)
    assert "Done." in done.result()
    assert_same_run(job, unbroken)
    assert "temporary copy of its working directory" in refused.result()
    assert "Waiting up to 6 s" in waited.result()
    assert "did not offer" in waited.result()
    uploaded = login("find", temporary, "-path", "*working_dir_files*")
    assert "train.py" in uploaded
    assert "/.env" not in uploaded
