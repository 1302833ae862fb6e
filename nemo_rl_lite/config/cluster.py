"""The settings under `cluster`."""

from typing import Annotated, Literal

from pydantic import Field

from nemo_rl_lite.config.section import QUOTED, Count, CountOrZero, Positive, Section

Directive = Annotated[str, Field(pattern=r"^[^\r\n\\]+$")]
"""Text that can stand in an `#SBATCH` line."""


class SlurmConfig(Section):
    """The job that `cluster=slurm` submits."""

    partition: Directive | None = None
    """Unset: the cluster's default."""
    account: Directive | None = None
    """Unset: your default."""
    time: Annotated[str, Field(pattern=r"^(\d+-)?\d+(:\d+){0,2}$"), QUOTED] | None = None
    """The job's time limit, as `sbatch --time` takes it. Unset: the partition's."""
    save_before_seconds: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Stop, save and requeue this long before the time limit. It must cover one step and one save.
    Unset: 600, or a quarter of `time` if that is less."""
    cpus_per_worker: Count | None = None
    """Unset: 8 with a GPU, and 1 without."""
    container_image: Directive | None = None
    """Run in this image, through Pyxis. Its `python` must have the project's dependencies."""
    container_mounts: list[Directive] = []
    """Further `SOURCE:TARGET` mounts. The working folder, the caches and all paths in the settings are mounted."""
    sbatch_options: list[Annotated[str, Field(pattern=r"^--[^\r\n\\]+$")]] = []
    """Further long options, such as `--qos=high`. They win over ours."""

    @property
    def limit_seconds(self) -> int:
        """`time` in seconds, or 0 if it is unset."""
        days, _, clock = (self.time or "0").rpartition("-")
        units = (3600, 60, 1) if days or clock.count(":") == 2 else (60, 1)
        clock_seconds = sum(int(part) * unit for part, unit in zip(clock.split(":"), units, strict=False))
        return 86400 * int(days or 0) + clock_seconds

    @property
    def warning_seconds(self) -> int:
        return self.save_before_seconds or min(600, self.limit_seconds // 4) or 600


class ClusterConfig(Section):
    """Where the workers run, and what happens when they fail."""

    launcher: Literal["ray", "slurm"] = "ray"
    """`ray` uses the cluster at `RAY_ADDRESS`, or else starts a private one. Set by the `cluster` group."""
    num_nodes: Count = 1
    """Machines. More than one needs Slurm or `RAY_ADDRESS`."""
    gpus_per_node: Count | None = None
    """Workers on each machine, on CPU too. Unset: all its GPUs; on CPU, as few as the layout needs."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`auto` is `cuda` where there is an NVIDIA GPU."""
    max_restarts: CountOrZero = 0
    """Times to go back to the last checkpoint with new workers, after one has raised, died or hung."""
    hang_timeout_seconds: Positive = 900.0
    """Workers that all stay in one call for this long have hung."""
    wait_timeout_seconds: Positive = 600.0
    """How long to wait for a Ray cluster to have room."""
    peak_tflops: Positive | None = None
    """One worker's peak, for `perf/mfu`. Unset: the data sheet's for a known GPU, else that of a timed matmul."""
    gpu_memory_gib: Positive | None = None
    """The memory of one GPU, to size and check the run by. Unset: the GPU's total, or 79 if none is in sight."""
    slurm: SlurmConfig = SlurmConfig()
