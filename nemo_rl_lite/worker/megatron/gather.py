"""Puts Hugging Face's tensors together from the ranks' parameters, one at a time and on any rank."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_rl_lite.worker.megatron.weight_map import ShardSpec
from nemo_rl_lite.worker.ops.collectives import all_reduce


@dataclass(frozen=True)
class TensorInfo:
    """A whole tensor, somewhere in the job."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    holders: list[int] = field(default_factory=list)
    """The ranks that can put it together, alone or with their TP group."""

    @property
    def bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Gatherer:
    """Gathers whole tensors. All ranks must make one, and then ask it for the same tensors in the same order."""

    def __init__(self, weight_map: Iterable[ShardSpec], get_parameter: Callable[[str], Tensor]) -> None:
        self._local_specs = {spec.name: spec for spec in weight_map if not spec.is_tied_copy}
        self._get_parameter = get_parameter
        self._rank = dist.get_rank()
        self._tp_group = parallel_state.get_tensor_model_parallel_group()
        self._tp_ranks = dist.get_process_group_ranks(self._tp_group)
        offers: list[Any] = [None] * dist.get_world_size()
        offer = [(spec.name, spec.shape, get_parameter(spec.parameter).dtype) for spec in self._local_specs.values()]
        dist.all_gather_object(offers, offer)
        self.tensors: dict[str, TensorInfo] = {}
        for rank, offer in enumerate(offers):
            for name, shape, dtype in offer:
                self.tensors.setdefault(name, TensorInfo(shape, dtype)).holders.append(rank)

    @torch.no_grad()
    def gather(self, name: str, receiver: int) -> Tensor | None:
        """Returns the tensor on the receiver, and None elsewhere. Ranks that have no part in it do not wait."""
        info = self.tensors[name]
        sender = receiver if receiver in info.holders else info.holders[0]
        whole = self._assemble(name, sender)
        if sender != receiver and self._rank == sender:
            assert whole is not None
            dist.send(whole, receiver)
        elif sender != receiver and self._rank == receiver:
            whole = torch.empty(info.shape, dtype=info.dtype, device=torch.cuda.current_device())
            dist.recv(whole, sender)
        return whole if self._rank == receiver else None

    def _assemble(self, name: str, sender: int) -> Tensor | None:
        spec = self._local_specs.get(name)
        if not spec:
            return None
        is_sharded = not spec.replicated and not spec.is_expert
        if sender not in (self._tp_ranks if is_sharded else [self._rank]):
            return None
        local = self._get_parameter(spec.parameter)
        whole = local.new_zeros(spec.shape)
        for hf_start, local_start, length in spec.slices:
            whole.narrow(spec.dim, hf_start, length).copy_(local.narrow(spec.dim, local_start, length))
        return all_reduce(whole, self._tp_group) if is_sharded else whole
