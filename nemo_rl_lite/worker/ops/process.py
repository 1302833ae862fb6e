"""Makes this process one rank of the job, for any backend."""

import contextlib
import ctypes
import mmap
import os
import platform
from datetime import timedelta

import torch
import torch.distributed as dist

from nemo_rl_lite.planning.plan import Plan

TIMEOUT = timedelta(days=1)
"""The time-out of every process group. The driver's watch over the workers ends a hung run long before it."""
# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def join(plan: Plan, rank: int, rendezvous: str) -> None:
    """Starts the group of all ranks. `rendezvous` is a `torch.distributed` init method."""
    if plan.settings.cluster.num_nodes == 1:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    take_device(plan)
    backend = "gloo" if plan.device == "cpu" else "nccl"
    dist.init_process_group(backend, rendezvous, timeout=TIMEOUT, rank=rank, world_size=plan.layout.world_size)


def take_device(plan: Plan) -> None:
    """A GPU worker's device is the first that it can see, and a CPU worker's is its share of the cores."""
    if plan.device == "cpu":
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // plan.workers_per_node))
        if platform.libc_ver()[0] == "glibc":
            _keep_heap(min(plan.device_memory // 2, 64 * plan.model.parameters))
        if plan.workers_per_node > 1:
            _use_batch_scheduling()
    else:
        torch.cuda.set_device(0)


def new_host_group() -> dist.ProcessGroup:
    """Returns a group of all ranks, for tensors in host memory. A new group does not inherit the world's time-out."""
    return dist.new_group(backend="gloo", timeout=TIMEOUT)


def _use_batch_scheduling() -> None:
    """Stops the threads that start from now on from preempting others when they wake.

    Where ranks share cores, gloo's reading thread would interrupt the holder of its lock, and then spin on that lock.
    """
    with contextlib.suppress(OSError):  # a sandbox may refuse
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _keep_heap(size: int) -> None:
    """Makes glibc keep freed memory, on huge pages.

    By default each large tensor is a fresh mapping of small pages, whose faults cost a third of the step.
    """
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    start = libc.malloc(ctypes.c_size_t(size))  # only addresses: no page exists until it is written to
    if start:
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
