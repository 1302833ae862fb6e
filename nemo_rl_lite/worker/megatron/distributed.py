"""Makes this process one rank of the job."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron import cpu_patches

TIMEOUT = timedelta(days=1)
"""The time-out of every process group. The driver's watch over the workers ends a hung run long before it."""


def join(plan: Plan, rank: int, rendezvous: str) -> None:
    """Starts the process groups. `rendezvous` is a `torch.distributed` init method.

    A GPU worker's device is the first that it can see.
    """
    if plan.settings.cluster.num_nodes == 1:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if plan.device == "cpu":
        threads = max(1, len(os.sched_getaffinity(0)) // plan.workers_per_node)
        cpu_patches.install(threads, heap_bytes=min(plan.device_memory // 2, 64 * plan.model.parameters))
        if plan.workers_per_node > 1:
            cpu_patches.use_batch_scheduling()
    else:
        if plan.layout.tp > 1:
            os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # starts a collective before its matmul
        torch.cuda.set_device(0)
    backend = "gloo" if plan.device == "cpu" else "nccl"
    dist.init_process_group(backend, rendezvous, timeout=TIMEOUT, rank=rank, world_size=plan.layout.world_size)
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=plan.layout.tp,
        pipeline_model_parallel_size=plan.layout.pp,
        context_parallel_size=plan.layout.cp,
        expert_model_parallel_size=plan.layout.ep,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=TIMEOUT // timedelta(minutes=1),
    )
    # Nothing here is random. The usual tracker would swap the generator's seed under SP, which a graph cannot hold.
    tensor_parallel.random.initialize_rng_tracker(inference_rng_tracker=True)


def new_host_group() -> dist.ProcessGroup:
    """Returns a group of all ranks, for tensors in host memory. A new group does not inherit the world's time-out."""
    return dist.new_group(backend="gloo", timeout=TIMEOUT)
