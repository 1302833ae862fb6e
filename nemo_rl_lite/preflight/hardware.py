"""What the job will run on."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from importlib.util import find_spec
from math import lcm
from pathlib import Path
from typing import Literal

from nemo_rl_lite.add_transformer_engine.needs import python_header
from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.errors import ConfigIssue, UserError
from nemo_rl_lite.preflight.host_checks import allocated_nodes
from nemo_rl_lite.preflight.rules import layout_of

GIB = 2**30
ASSUMED_GPU_GIB = 79
LEAST_DRIVER_CUDA = 13000
"""As NVML counts: CUDA 13.0, which driver 580 brings."""
ADD_ENGINE = "run `python -m nemo_rl_lite.add_transformer_engine`, as docs/install.md shows."


@dataclass(frozen=True)
class Hardware:
    device: Literal["cpu", "cuda"]
    workers_per_node: int
    memory: int
    precision: Literal["float32", "bfloat16"]
    transformer_engine: bool
    triton: bool


def find_hardware(settings: Settings) -> tuple[Hardware, list[ConfigIssue]]:
    cluster, megatron, mistakes = settings.cluster, settings.policy.megatron_cfg, []
    gpus = {} if cluster.device == "cpu" else local_gpus()
    count = len(gpus)
    undecided = cluster.device == "auto" or (cluster.device == "cuda" and not cluster.gpus_per_node)
    if cluster.launcher == "slurm" and not (gpus and allocated_nodes()):
        # A login node's own GPUs say nothing of the job's.
        gpus, count = {}, _partition_gpus(cluster.slurm.partition) if undecided and shutil.which("sinfo") else 0
    device: Literal["cpu", "cuda"] = "cuda" if cluster.device == "cuda" or count else "cpu"
    elsewhere = bool(os.environ.get("RAY_ADDRESS")) or cluster.launcher == "slurm"
    layout, nodes = layout_of(settings), cluster.num_nodes
    replica = lcm(layout.tp * layout.cp, layout.ep) * layout.pp
    fewest = next(count for count in range(1, replica + 1) if count * nodes % replica == 0)
    workers = cluster.gpus_per_node or count or fewest

    if workers * nodes % replica:
        product = ("TP x CP" if layout.ep == 1 else "lcm(TP x CP, EP)") + " x PP" * (layout.pp > 1)
        rule = f"{workers * nodes} workers ({nodes} x {workers}) are not a multiple of {product} = {replica}."
        mistakes.append(ConfigIssue("cluster.gpus_per_node", workers, rule, f"cluster.gpus_per_node={fewest}"))
    if not elsewhere and not settings.dry_run:
        if nodes > 1:
            fix = "cluster=slurm, or set RAY_ADDRESS, or cluster.num_nodes=1"
            mistakes.append(ConfigIssue("cluster.num_nodes", nodes, "Several nodes need Slurm or a Ray cluster.", fix))
        if device == "cuda" and not gpus:
            fix = "cluster.device=cpu, or dry_run=true to check the settings alone"
            mistakes.append(ConfigIssue("cluster.device", "cuda", "This machine shows no NVIDIA GPU.", fix))
        elif device == "cuda" and workers > len(gpus):
            rule = f"This machine shows {len(gpus)} GPUs."
            mistakes.append(ConfigIssue("cluster.gpus_per_node", workers, rule, f"cluster.gpus_per_node={len(gpus)}"))
        if gpus and (driver := outdated_driver()):
            rule, fix = (
                f"NVIDIA's driver is {driver}, and torch needs 580 or later.",
                "update it, or cluster.device=cpu",
            )
            mistakes.append(ConfigIssue("cluster.device", cluster.device, rule, fix))

    precision = settings.policy.precision or ("bfloat16" if device == "cuda" else "float32")
    installed = find_spec("transformer_engine") is not None
    # In float32 its matrix multiplies would round to TF32, and its fused attention does not run.
    suits = device == "cuda" and precision == "bfloat16" and settings.policy.kernels.transformer_engine
    if megatron.fp8_cfg.enabled and not (suits and (installed or settings.dry_run)):
        key = "policy.megatron_cfg.fp8_cfg.enabled"
        fix = f"{key}=false" + (f", or {ADD_ENGINE}" if suits else "")
        mistakes.append(ConfigIssue(key, True, "FP8 needs GPUs, bfloat16 and Transformer Engine.", fix))

    if cluster.gpu_memory_gib:
        memory = int(cluster.gpu_memory_gib * GIB)
    elif device == "cuda":
        memory = min(gpus.values(), default=ASSUMED_GPU_GIB * GIB)
    else:
        memory = host_memory() // workers
    triton = elsewhere or not gpus or missing_for_triton() is None
    return Hardware(device, workers, memory, precision, suits and installed, triton), mistakes


def outdated_driver() -> str | None:
    """Its version, if it is too old for torch's CUDA. Such a driver still lists its GPUs."""
    import pynvml

    is_outdated = pynvml.nvmlSystemGetCudaDriverVersion() < LEAST_DRIVER_CUDA
    # NVIDIA's compatibility package, which containers bring, gives an older driver a newer CUDA.
    has_compatibility = "compat" in os.environ.get("LD_LIBRARY_PATH", "")
    return pynvml.nvmlSystemGetDriverVersion() if is_outdated and not has_compatibility else None


def missing_for_triton() -> str | None:
    """Triton compiles a small C launcher for its kernels when they first run."""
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
    rows = [line.partition(" ")[::2] for line in listing.stdout.splitlines()]
    chosen = [gres for name, gres in rows if (name.rstrip("*") in partition.split(",") if partition else "*" in name)]
    counts = [sum(map(int, re.findall(r"\bgpu:(?:[^:,(]+:)?(\d+)(?=[(,]|$)", gres))) for gres in chosen]
    return min(filter(None, counts), default=0)


def host_memory() -> int:
    total, limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.is_file() else ""
    return min(total, int(text)) if text.isdigit() else total
