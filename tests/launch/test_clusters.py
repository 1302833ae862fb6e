"""A real Slurm of two nodes, and a real Ray job server, in namespaces that have no route out. Holds R6."""

import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.jobs import REWARDS, ROOT, SFT, assert_same_run, finished
from tests.launch.running import AWKWARD, HELD, wait_until

pytestmark = [
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("slurmctld"), reason="It needs root and Slurm."),
    pytest.mark.xdist_group("slurm"),
]
ON_SLURM = {"cluster": "slurm"}


@pytest.fixture(scope="module")
def login_node(tmp_path_factory):
    """What to put before a command to run it there."""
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
    enter, folder = login_node

    def run(*command, status=0, **variables):
        environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), **variables}
        result = finished([*enter, *map(str, command)], status, env=environment)
        return result.stdout + result.stderr

    return run


def submitted(login, job, *settings, **short):
    found = re.search(r"Submitted job (\d+). Its log is (.*)", login(*job.command(ON_SLURM, *settings, **short)))
    return found[1], Path(found[2])


def reaches(login, number, *states):
    def shown():
        text = login("scontrol", "show", "job", number)
        return re.search(rf"JobState=({'|'.join(states)}|FAILED|COMPLETED)\b", text) and text

    return wait_until(shown, pause=0.5)


def test_cp_2_across_nodes_is_signalled_requeues_and_ends_equal_to_one_unbroken_rank(login, job, unbroken, hold):
    job = job.named(AWKWARD)
    number, log = submitted(login, job, HELD, {"cluster.num_nodes": 2, "cluster.slurm.time": "30"}, cp=2)
    wait_until(lambda: len(job.lines()) == 2 or "Traceback" in (log.read_text() if log.exists() else ""))
    assert "is queued or running" in login(*job.command(ON_SLURM, HELD), status=2)
    login("scancel", "--batch", "--signal=USR1", number)
    wait_until((job.folder / "STOP").exists, 10)
    hold.unlink()
    assert "Restarts=1" in reaches(login, number, "PENDING"), log.read_text()
    # Slurm refuses a start within the second in which it revoked the first run's credential.
    login("scontrol", "update", f"job={number}", "StartTime=now+2")
    assert "ExitCode=0:0" in reaches(login, number, "COMPLETED"), log.read_text()
    assert "Resuming from" in log.read_text() and not Path("ran").exists()
    assert_same_run(job, unbroken)


def test_a_sweep_is_one_job_for_each_point_and_a_failing_job_has_a_failing_status(login, job):
    rewards = {"env.rewards": f"['{REWARDS}:broken'],[length]"}
    output = login(*job.command(ON_SLURM, HELD, rewards), "-m", status=1)
    bad, good = (
        login("scontrol", "show", "job", number) for number in re.findall(r"^Job (\d+):", output, re.MULTILINE)
    )
    assert "JobState=FAILED" in bad and "ExitCode=1:0" in bad and "JobState=COMPLETED" in good
    assert "the grader's key" in output and "1 of 2 points did not finish" in output


def test_inside_an_allocation_it_uses_that_and_checks_that_output_dir_is_shared(login, job):
    output = login("salloc", "--nodes=2", *job.command(ON_SLURM, SFT, {"output_dir": "/run/node/out"}), status=2)
    assert "n1 does not see /run/node/out" in output


def test_a_dry_run_prints_the_script(login, job):
    options = {"cluster.slurm.sbatch_options": ["--comment=a b"], "cluster.slurm.container_image": "our/image:1"}
    output = login(*job.command(ON_SLURM, SFT, options, dry_run=True))
    assert "#SBATCH '--comment=a b'" in output and "--container-image=our/image:1" in output
    assert not (job.folder / "slurm").exists()


def test_a_ray_job_runs_and_refuses_a_folder_that_would_vanish(login, job, unbroken, tmp_path, monkeypatch):
    project, job = tmp_path / "project", job.named(AWKWARD)
    for name in ("nemo_rl_lite", "configs"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("train.py", ".rayignore"):
        shutil.copy(ROOT / name, project)
    (project / ".env").write_text("SECRET=1")
    (tmp_path / "ray_bootstrap_config.yaml").touch()  # with it, the API server asks no cloud metadata address
    monkeypatch.chdir(project)
    ray, temporary = Path(sys.executable).with_name("ray"), "/run/node/ray"
    quiet = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}
    quiet |= {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    quiet["RAY_AUTH_TOKEN"] = secrets.token_hex(16)
    # It ends with the namespace.
    login("sh", "-c", f'"$0" start --head --num-cpus=2 --temp-dir={temporary} >"$HOME/head.log" 2>&1', ray, **quiet)
    submit = ray, "job", "submit", "--address=http://127.0.0.1:8265", "--working-dir", ".", "--", sys.executable
    assert "Done." in login(*submit, "train.py", *job.arguments(HELD), **quiet)
    assert_same_run(job, unbroken)
    refusal = login(*submit, "train.py", *job.arguments(HELD, output_dir="out"), status=1, **quiet)
    assert "temporary copy of its working directory" in refusal
    uploaded = login("find", temporary, "-path", "*working_dir_files*")
    assert "train.py" in uploaded and "/.env" not in uploaded
    crowded = job.named("crowded").arguments(SFT, {"cluster.wait_timeout_seconds": 6}, workers=3)
    waited = login(*submit, "train.py", *crowded, status=1, **quiet)
    assert "Waiting up to 6 s" in waited and "did not offer" in waited
