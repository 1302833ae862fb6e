"""Checks the settings against the host where the command runs: its disk, its packages and its launcher."""

import os
import shutil
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.errors import ConfigIssue
from nemo_rl_lite.launch.ray.compat import job_has_working_dir


def check_host(settings: Settings) -> Iterator[ConfigIssue]:
    yield from _check_output_dir(settings)
    yield from _check_trackers(settings)
    if settings.cluster.launcher == "slurm":
        yield from _check_slurm(settings)


def _check_output_dir(settings: Settings) -> Iterator[ConfigIssue]:
    name = settings.output_dir
    folder = Path(name).resolve()
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        rule = f"{existing} is not a folder that can be written to."
        yield ConfigIssue("output_dir", name, rule, "output_dir=outputs/a")
    if job_has_working_dir() and folder.is_relative_to(Path.cwd()):
        rule = "A Ray job runs in a temporary copy of its working directory, and all that is written there is lost."
        yield ConfigIssue("output_dir", name, rule, "an absolute path that all nodes see, such as output_dir=/shared/a")


def _check_trackers(settings: Settings) -> Iterator[ConfigIssue]:
    for tracker in ("tensorboard", "wandb", "mlflow"):
        key = f"logger.{tracker}_enabled"
        if settings.at(key) and not find_spec(tracker):
            fix = f"install the `{tracker}` extra, or {key}=false"
            yield ConfigIssue(key, True, f"{tracker} is not installed.", fix)


def _check_slurm(settings: Settings) -> Iterator[ConfigIssue]:
    cluster = settings.cluster
    if not settings.dry_run and not shutil.which("sbatch"):
        fix = "run this on a login node, or cluster=local"
        yield ConfigIssue("cluster.launcher", "slurm", "This machine has no sbatch.", fix)
    limit = cluster.slurm.limit_seconds
    if 0 < limit <= cluster.slurm.warning_seconds:
        key = "cluster.slurm.save_before_seconds"
        rule = f"It leaves nothing of the job's {limit} s."
        yield ConfigIssue(key, cluster.slurm.warning_seconds, rule, f"{key}={limit // 4}")
    if set(str(Path(settings.output_dir).resolve())) & set("\\\r\n"):
        rule = "Slurm takes no backslash or line break in a log's path."
        yield ConfigIssue("output_dir", settings.output_dir, rule, "another name")
    nodes = allocated_nodes()
    if nodes and cluster.num_nodes > nodes:
        rule = f"The allocation that this command runs in has {nodes}."
        yield ConfigIssue("cluster.num_nodes", cluster.num_nodes, rule, f"cluster.num_nodes={nodes}")


def allocated_nodes() -> int:
    """Returns the number of nodes in the Slurm allocation that this runs in, or 0 outside one."""
    return int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) if os.environ.get("SLURM_JOB_ID") else 0
