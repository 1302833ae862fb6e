"""The login node's part: check, fetch and prepare everything, and only then ask Slurm for nodes."""

import getpass
import os
import subprocess
import sys
from pathlib import Path

from nemo_rl_lite.driver.run import has_work, prepared
from nemo_rl_lite.driver.tracking.console import say
from nemo_rl_lite.errors import RunError, UserError
from nemo_rl_lite.launch import job
from nemo_rl_lite.launch.slurm.script import log_of, script
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight.host_checks import allocated_nodes
from nemo_rl_lite.storage import atomic_files


def run_on_slurm(plan: Plan) -> None:
    """Submits the run as a job or, inside an allocation, becomes its script."""
    folder = Path(plan.settings.output_dir).absolute()
    in_allocation = allocated_nodes() > 0
    queued = None if plan.settings.dry_run else queued_job(folder)
    if queued:
        raise UserError(f"The job {queued} is queued or running for {folder}. Wait for it, or `scancel {queued}`.")
    with prepared(plan) as ready:
        if plan.settings.dry_run:
            say(f"\n{script(plan, submitted=not in_allocation)}")
        if not has_work(ready):
            return
    if in_allocation:
        sys.stdout.flush()
        os.execvp("bash", ["bash", str(write_job(plan, submitted=False))])
    number = submit(plan)
    say(f"Submitted job {number}. Its log is {log_of(folder, number)}")


def write_job(plan: Plan, submitted: bool) -> Path:
    folder = Path(plan.settings.output_dir).absolute() / "slurm"
    job.write_settings(plan, folder / "settings.json")
    atomic_files.write_text(folder / "job.sh", script(plan, submitted))
    return folder / "job.sh"


def submit(plan: Plan) -> str:
    file = write_job(plan, submitted=True)
    result = subprocess.run(["sbatch", "--parsable", file], capture_output=True, text=True)
    if result.returncode:
        raise UserError(f"Slurm refused {file}:\n{result.stderr.strip()}")
    number = result.stdout.split()[-1].partition(";")[0]
    atomic_files.write_text(file.with_name("job_id"), number)
    return number


def queued_job(output_dir: Path) -> str | None:
    """Returns the job last submitted for this folder, if it has not ended."""
    file = output_dir / "slurm" / "job_id"
    return file.read_text() if file.exists() and file.read_text() in queued_jobs() else None


def queued_jobs() -> set[str]:
    command = ["squeue", "--noheader", "--all", "--format=%A", f"--user={getpass.getuser()}"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RunError(f"squeue failed, and any jobs go on: {result.stderr.strip()}")
    return set(result.stdout.split())
