"""Mistakes that show against the place where the command runs: its disk, its launcher, its packages."""

import os
import shutil
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.errors import ConfigIssue
from nemo_rl_lite.launch.ray.compat import job_has_working_dir


def check_place(settings: Settings) -> Iterator[ConfigIssue]:
    name, folder, cluster = settings.output_dir, Path(settings.output_dir).resolve(), settings.cluster
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        yield ConfigIssue(
            "output_dir", name, f"{existing} is not a folder that can be written to.", "output_dir=outputs/a"
        )
    if job_has_working_dir() and folder.is_relative_to(Path.cwd()):
        rule = "A Ray job runs in a temporary copy of its working directory, and all that is written there is lost."
        yield ConfigIssue("output_dir", name, rule, "an absolute path that all nodes see, such as output_dir=/shared/a")
    for tracker in ("tensorboard", "wandb", "mlflow"):
        if settings.at(key := f"logger.{tracker}_enabled") and not find_spec(tracker):
            yield ConfigIssue(
                key, True, f"{tracker} is not installed.", f"install the `{tracker}` extra, or {key}=false"
            )
    if cluster.launcher != "slurm":
        return
    if not settings.dry_run and not shutil.which("sbatch"):
        fix = "run this on a login node, or cluster=local"
        yield ConfigIssue("cluster.launcher", "slurm", "This machine has no sbatch.", fix)
    if 0 < (limit := cluster.slurm.limit_seconds) <= cluster.slurm.warning_seconds:
        key, rule = "cluster.slurm.save_before_seconds", f"It leaves nothing of the job's {limit} s."
        yield ConfigIssue(key, cluster.slurm.warning_seconds, rule, f"{key}={limit // 4}")
    if set(str(folder)) & set("\\\r\n"):
        yield ConfigIssue("output_dir", name, "Slurm takes no backslash or line break in a log's path.", "another name")
    if (nodes := allocated_nodes()) and cluster.num_nodes > nodes:
        rule = f"The allocation that this command runs in has {nodes}."
        yield ConfigIssue("cluster.num_nodes", cluster.num_nodes, rule, f"cluster.num_nodes={nodes}")


def allocated_nodes() -> int:
    """0 outside a Slurm allocation."""
    return int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) if os.environ.get("SLURM_JOB_ID") else 0
