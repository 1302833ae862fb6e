"""What the job will run on."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from nemo_rl_lite.add_transformer_engine.needs import python_header
from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.errors import ConfigIssue, UserError
from nemo_rl_lite.preflight.host_checks import allocated_nodes
from nemo_rl_lite.preflight.split import check_split, min_workers_per_node

GIB = 2**30
ASSUMED_GPU_GIB = 79
MIN_DRIVER_CUDA = 13000
"""As NVML counts: CUDA 13.0, which driver 580 brings."""
ADD_ENGINE = "run `python -m nemo_rl_lite.add_transformer_engine`, as docs/install.md shows."


@dataclass(frozen=True)
class Hardware:
    """The devices of one node, and the libraries that can run on them."""

    device: Literal["cpu", "cuda"]
    workers_per_node: int
    memory: int
    """The bytes of one worker's device."""
    precision: Literal["float32", "bfloat16"]
    transformer_engine: bool
    triton: bool
    has_fla: bool


def find_hardware(settings: Settings) -> tuple[Hardware, list[ConfigIssue]]:
    cluster = settings.cluster
    gpus, gpus_per_node = _find_gpus(settings)
    device: Literal["cpu", "cuda"] = "cuda" if cluster.device == "cuda" or gpus_per_node else "cpu"
    runs_elsewhere = bool(os.environ.get("RAY_ADDRESS")) or cluster.launcher == "slurm"
    workers = cluster.gpus_per_node or gpus_per_node or min_workers_per_node(settings)
    issues = list(check_split(settings, workers))
    if not runs_elsewhere and not settings.dry_run:
        issues += _check_local_run(settings, device, workers, len(gpus))

    precision = settings.policy.precision or ("bfloat16" if device == "cuda" else "float32")
    has_engine = find_spec("transformer_engine") is not None
    # In float32 its matrix multiplies would round to TF32, and its fused attention does not run.
    wants_engine = device == "cuda" and precision == "bfloat16" and settings.policy.kernels.transformer_engine
    wants_engine = wants_engine and not settings.policy.dtensor_cfg.enabled
    supports_fp8 = wants_engine and (has_engine or settings.dry_run)
    if settings.policy.megatron_cfg.fp8_cfg.enabled and not supports_fp8 and not settings.policy.dtensor_cfg.enabled:
        key = "policy.megatron_cfg.fp8_cfg.enabled"
        fix = f"{key}=false, or {ADD_ENGINE}" if wants_engine else f"{key}=false"
        issues.append(ConfigIssue(key, True, "FP8 needs GPUs, bfloat16 and Transformer Engine.", fix))

    if cluster.gpu_memory_gib:
        memory = int(cluster.gpu_memory_gib * GIB)
    elif device == "cuda":
        memory = min(gpus.values(), default=ASSUMED_GPU_GIB * GIB)
    else:
        memory = host_memory() // workers
    triton = runs_elsewhere or not gpus or missing_for_triton() is None
    has_fla = find_spec("fla") is not None
    return Hardware(device, workers, memory, precision, wants_engine and has_engine, triton, has_fla), issues


def _find_gpus(settings: Settings) -> tuple[dict[str, int], int]:
    """Returns the local GPUs that stand for the job's, and how many GPUs a node of the job has."""
    cluster = settings.cluster
    gpus = {} if cluster.device == "cpu" else local_gpus()
    if cluster.launcher != "slurm" or (gpus and allocated_nodes()):
        return gpus, len(gpus)
    # A login node's own GPUs say nothing of the job's.
    needs_count = cluster.device == "auto" or (cluster.device == "cuda" and not cluster.gpus_per_node)
    if needs_count and shutil.which("sinfo"):
        return {}, _partition_gpus(cluster.slurm.partition)
    return {}, 0


def _check_local_run(settings: Settings, device: str, workers: int, gpus: int) -> Iterator[ConfigIssue]:
    cluster = settings.cluster
    if cluster.num_nodes > 1:
        fix = "cluster=slurm, or set RAY_ADDRESS, or cluster.num_nodes=1"
        yield ConfigIssue("cluster.num_nodes", cluster.num_nodes, "Several nodes need Slurm or a Ray cluster.", fix)
    if device == "cuda" and not gpus:
        fix = "cluster.device=cpu, or dry_run=true to check the settings alone"
        yield ConfigIssue("cluster.device", "cuda", "This machine shows no NVIDIA GPU.", fix)
    elif device == "cuda" and workers > gpus:
        key = "cluster.gpus_per_node"
        yield ConfigIssue(key, workers, f"This machine shows {gpus} GPUs.", f"{key}={gpus}")
    driver = outdated_driver() if gpus else None
    if driver:
        rule = f"NVIDIA's driver is {driver}, and torch needs 580 or later."
        yield ConfigIssue("cluster.device", cluster.device, rule, "update it, or cluster.device=cpu")


def outdated_driver() -> str | None:
    """Returns the NVIDIA driver's version if it is too old for torch's CUDA. Such a driver still lists its GPUs."""
    import pynvml

    is_outdated = pynvml.nvmlSystemGetCudaDriverVersion() < MIN_DRIVER_CUDA
    # NVIDIA's compatibility package, which containers bring, gives an older driver a newer CUDA.
    has_compatibility = "compat" in os.environ.get("LD_LIBRARY_PATH", "")
    return pynvml.nvmlSystemGetDriverVersion() if is_outdated and not has_compatibility else None


def missing_for_triton() -> str | None:
    """Returns what is missing for Triton to compile the small C launcher of its kernels, if anything is."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"a C compiler ({' or '.join(compilers)})"
    if not python_header().is_file():
        return "Python's headers (python3-dev)"
    return None


def local_gpus() -> dict[str, int]:
    """The total memory of each GPU that this process may use, by its name in `CUDA_VISIBLE_DEVICES`."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return {}
    every = [str(index) for index in range(pynvml.nvmlDeviceGetCount())]
    gpus = {}
    for name in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(every)).split(","):
        name = name.strip()
        if name in every:
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(name))
        elif name.startswith(("GPU-", "MIG-")):
            handle = pynvml.nvmlDeviceGetHandleByUUID(name)
        else:
            break  # as CUDA does, at -1 or an empty list
        gpus[name] = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    return gpus


def _partition_gpus(partition: str | None) -> int:
    """The fewest that a node has, among the partition's nodes with GPUs."""
    partition = os.environ.get("SLURM_JOB_PARTITION") or partition
    listing = subprocess.run(["sinfo", "--noheader", "--format=%P %G"], capture_output=True, text=True)
    if listing.returncode:
        raise UserError(f"sinfo failed: {listing.stderr.strip()}")
    counts = []
    for line in listing.stdout.splitlines():
        name, _, gres = line.partition(" ")
        is_default = "*" in name
        is_chosen = name.rstrip("*") in partition.split(",") if partition else is_default
        if is_chosen:
            counts.append(sum(map(int, re.findall(r"\bgpu:(?:[^:,(]+:)?(\d+)(?=[(,]|$)", gres))))
    return min(filter(None, counts), default=0)


def host_memory() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.is_file() else ""
    return min(total, int(text)) if text.isdigit() else total
