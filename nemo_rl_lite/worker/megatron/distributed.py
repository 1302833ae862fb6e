"""Makes this process one rank of the job."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron import cpu_patches

TIMEOUT = timedelta(days=1)
"""Of every process group. The driver's watch over the workers ends a hung run long before it."""


def join(plan: Plan, rank: int, rendezvous: str) -> None:
    """`rendezvous` is a `torch.distributed` init method. A GPU worker's device is the first that it can see."""
    if plan.settings.cluster.num_nodes == 1:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if plan.device == "cpu":
        threads = max(1, len(os.sched_getaffinity(0)) // plan.workers_per_node)
        cpu_patches.install(threads, heap_bytes=min(plan.device_memory // 2, 64 * plan.model.parameters))
    else:
        if plan.layout.tp > 1:
            os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # starts a collective before its matmul
        torch.cuda.set_device(0)
    backend = "gloo" if plan.device == "cpu" else "nccl"
    dist.init_process_group(backend, rendezvous, timeout=TIMEOUT, rank=rank, world_size=plan.layout.world_size)
    parallel_state.initialize_model_parallel(
        plan.layout.tp,
        plan.layout.pp,
        context_parallel_size=plan.layout.cp,
        expert_model_parallel_size=plan.layout.ep,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=TIMEOUT // timedelta(minutes=1),
    )
    # Nothing here is random. The usual tracker would swap the generator's seed under SP, which a graph cannot hold.
    tensor_parallel.random.initialize_rng_tracker(inference_rng_tracker=True)


def new_host_group() -> dist.ProcessGroup:
    """Of all ranks, for tensors in host memory. A new group does not inherit the world's time-out."""
    return dist.new_group(backend="gloo", timeout=TIMEOUT)


def uses_triton(tensor: torch.Tensor) -> bool:
    """Triton's interpreter runs the GPU kernels on CPU tensors, slowly."""
    return tensor.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"


def all_gather(tensor: torch.Tensor, group: dist.ProcessGroup, dim: int = 0) -> torch.Tensor:
    """All ranks' tensors, joined along `dim` in rank order."""
    if group.size() == 1:
        return tensor
    whole = tensor.new_empty(group.size() * len(tensor), *tensor.shape[1:])
    dist.all_gather_into_tensor(whole, tensor.contiguous(), group=group)
    return whole if dim == 0 else torch.cat(whole.chunk(group.size()), dim)


def all_reduce(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Sums in place."""
    if group.size() > 1:
        dist.all_reduce(tensor, group=group)
    return tensor


def reduce_scatter(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    if group.size() == 1:
        return tensor
    part = tensor.new_empty(len(tensor) // group.size(), *tensor.shape[1:])
    dist.reduce_scatter_tensor(part, tensor, group=group)
    return part
