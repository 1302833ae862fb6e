"""Collectives over plain `torch.distributed` groups. Each does nothing in a group of one rank."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


def all_gather(tensor: Tensor, group: ProcessGroup, dim: int = 0) -> Tensor:
    """Returns all ranks' tensors, joined along `dim` in rank order."""
    if group.size() == 1:
        return tensor
    gathered = tensor.new_empty(group.size() * len(tensor), *tensor.shape[1:])
    dist.all_gather_into_tensor(gathered, tensor.contiguous(), group=group)
    return gathered if dim == 0 else torch.cat(gathered.chunk(group.size()), dim)


def all_reduce(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Sums the ranks' tensors in place."""
    if group.size() > 1:
        dist.all_reduce(tensor, group=group)
    return tensor


def reduce_scatter(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Returns this rank's shard of the sum of the ranks' tensors."""
    if group.size() == 1:
        return tensor
    shard = tensor.new_empty(len(tensor) // group.size(), *tensor.shape[1:])
    dist.reduce_scatter_tensor(shard, tensor, group=group)
    return shard


def all_to_all(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Sends the tensor's shards to the ranks in order, and returns those that came. The gradient goes the same way."""
    return tensor if group.size() == 1 else _AllToAll.apply(tensor, group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        received = tensor.new_empty(tensor.shape)
        dist.all_to_all_single(received, tensor.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return all_to_all(gradient, ctx.group), None


def local_shard(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Returns this rank's shard of a tensor that every rank holds, as a view along the first dimension."""
    return tensor.chunk(group.size())[group.rank()]
