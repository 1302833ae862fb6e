"""Puts Hugging Face's tensors together from the ranks' parameters, one at a time and on any rank."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_rl_lite.worker.megatron.distributed import all_reduce
from nemo_rl_lite.worker.megatron.weight_map import ShardSpec


@dataclass(frozen=True)
class Held:
    """A whole tensor, somewhere in the job."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    holders: list[int] = field(default_factory=list)
    """The ranks that can put it together, alone or with their TP group."""

    @property
    def bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Gatherer:
    """All ranks must make one, and then ask it for the same tensors in the same order."""

    def __init__(self, mapping: Iterable[ShardSpec], read: Callable[[str], Tensor]) -> None:
        """`read` gives a parameter."""
        self._own = {mapped.name: mapped for mapped in mapping if not mapped.is_copy}
        self._read = read
        self._rank = dist.get_rank()
        self._tp = parallel_state.get_tensor_model_parallel_group()
        self._tp_ranks = dist.get_process_group_ranks(self._tp)
        offers: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(offers, [(one.name, one.shape, read(one.parameter).dtype) for one in self._own.values()])
        self.tensors: dict[str, Held] = {}
        for rank, offer in enumerate(offers):
            for name, shape, dtype in offer:
                self.tensors.setdefault(name, Held(shape, dtype)).holders.append(rank)

    @torch.no_grad()
    def gather(self, name: str, receiver: int) -> Tensor | None:
        """None on all ranks but the receiver. Those that have no part in it do not wait."""
        held = self.tensors[name]
        sender = receiver if receiver in held.holders else held.holders[0]
        whole = self._assemble(name, sender)
        if sender != receiver and self._rank == sender:
            assert whole is not None
            dist.send(whole, receiver)
        elif sender != receiver and self._rank == receiver:
            whole = torch.empty(held.shape, dtype=held.dtype, device=torch.cuda.current_device())
            dist.recv(whole, sender)
        return whole if self._rank == receiver else None

    def _assemble(self, name: str, sender: int) -> Tensor | None:
        if not (mapped := self._own.get(name)):
            return None
        is_split = not mapped.replicated and not mapped.of_expert
        if sender not in (self._tp_ranks if is_split else [self._rank]):
            return None
        local = self._read(mapped.parameter)
        whole = local.new_zeros(mapped.shape)
        for start, offset, length in mapped.runs:
            whole.narrow(mapped.dim, start, length).copy_(local.narrow(mapped.dim, offset, length))
        return all_reduce(whole, self._tp) if is_split else whole
