"""What a node holds in host memory, beside the tensors on its workers' devices."""

import os

from nemo_rl_lite.errors import ConfigIssue, SettingsError
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight import memory
from nemo_rl_lite.preflight.hardware import host_memory

GIB = 2**30
WORKER_BYTES = {"cuda": 8 * GIB, "cpu": 2 * GIB}
"""Allowed for a worker's libraries and buffers."""
DRIVER_BYTES = {"cuda": 16 * GIB, "cpu": 4 * GIB}
"""Allowed for the driver, Ray and the reward functions."""
HEADROOM = 1.25


def node_bytes(plan: Plan) -> dict[str, int]:
    """Returns a node's host memory by purpose, if all its workers are of the pipeline stage that needs most."""
    worst = max((stage.host() for stage in memory.stages_of(plan)), key=lambda parts: sum(parts.values()))
    for scorer in plan.scorers.values():
        if scorer.offloads and plan.device == "cuda":
            worst[str(scorer.scorer_key)] = memory.stages_of(scorer)[0].host()["offload"]
    return {name: size * plan.trainer_share.per_node for name, size in worst.items()}


def node_peak_bytes(plan: Plan) -> int:
    """Returns the sum of the peaks of a node's workers, on the node where that is most."""
    trainers = plan.trainer_share.per_node * (memory.peak_bytes(plan) + memory.scorers_bytes(plan))
    if not plan.samplers:
        return trainers
    share = plan.samplers.share
    samplers = share.per_node * memory.peak_bytes(plan.samplers.plan)
    return max(trainers, samplers) if share.first_node else trainers + samplers


def bytes_to_request(plan: Plan) -> int:
    """Returns the memory to request for each node. A scheduler ends a job that takes more, so this errs high."""
    tensors = HEADROOM * sum(node_bytes(plan).values())
    if plan.device == "cpu":
        tensors += node_peak_bytes(plan) / memory.USABLE["cpu"]
    processes = plan.workers_per_node + len(plan.scorers) * plan.trainer_share.per_node
    return int(tensors) + processes * WORKER_BYTES[plan.device] + DRIVER_BYTES[plan.device]


def check_this_machine(plan: Plan) -> None:
    """Refuses a run that would be killed here for lack of host memory, as late as in its first save."""
    settings = plan.settings
    if settings.dry_run or settings.cluster.launcher == "slurm" or os.environ.get("RAY_ADDRESS"):
        return
    parts = node_bytes(plan)
    needed = sum(parts.values())
    if plan.device == "cpu":
        needed += node_peak_bytes(plan)
    total = host_memory()
    if parts.get("offload", 0) > total:
        rule = f"It takes {parts['offload'] / GIB:.1f} GiB of host memory, and this machine has {total / GIB:.1f}."
        key = "policy.dtensor_cfg.cpu_offload" if plan.traced else "policy.optimizer.optimizer_cpu_offload"
        raise SettingsError([ConfigIssue(key, True, rule, f"more nodes, or policy.lora.enabled=true, or {key}=false")])
    if "checkpoint" in parts and needed > total:
        rule = (
            f"A save copies {parts['checkpoint'] / GIB:.1f} GiB to host memory. "
            f"The run then needs {needed / GIB:.1f} GiB of it, and this machine has {total / GIB:.1f}."
        )
        fix = "more nodes, or policy.lora.enabled=true, or checkpointing.enabled=false"
        raise SettingsError([ConfigIssue("checkpointing.enabled", True, rule, fix)])
