"""The process group of the trainers' and the samplers' ranks. It stands beside their own worlds, and may fail alone."""

import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.interfaces import Meeting

HANG_TIMEOUT_SHARE = 1 / 3
"""A rank gives a peer up well before the driver would give up that rank."""


class BridgeBroken(Exception):
    """A peer has gone, or does not answer."""


class Bridge:
    """All of the meeting's ranks must make one, and then make the same calls."""

    def __init__(self, plan: Plan, meeting: Meeting, rank: int) -> None:
        self.size = meeting.size
        self.rank = rank
        self._device = plan.device
        self._timeout = timedelta(seconds=HANG_TIMEOUT_SHARE * plan.settings.cluster.hang_timeout_seconds)
        with _as_broken():
            store, _, _ = next(dist.rendezvous(meeting.address, rank, self.size, timeout=self._timeout))
            store.set_timeout(self._timeout)
            self._group: Any = self._new_group(store)

    def all_to_all(self, sent: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> Tensor:
        """Takes and returns bytes, rank after rank."""
        received = sent.new_empty(sum(received_sizes))
        with _as_broken():
            self._group.alltoall_base(received, sent, received_sizes, sent_sizes).wait(self._timeout)
        return received

    def exchange(self, values: Mapping[int, Any]) -> dict[int, Any]:
        """Sends a value to each of some ranks, and returns those that have come, by their senders."""
        messages = [pickle.dumps(values[rank]) if rank in values else b"" for rank in range(self.size)]
        sizes = [len(message) for message in messages]
        size_bytes = [torch.int64.itemsize] * self.size
        as_bytes = torch.tensor(sizes, device=self._device).view(torch.uint8)
        their_sizes = self.all_to_all(as_bytes, size_bytes, size_bytes).view(torch.int64).tolist()
        joined = torch.frombuffer(bytearray().join(messages), dtype=torch.uint8) if values else as_bytes[:0]
        theirs = self.all_to_all(joined.to(self._device), sizes, their_sizes).cpu().split(their_sizes)
        return {rank: pickle.loads(message.numpy().tobytes()) for rank, message in enumerate(theirs) if len(message)}

    def close(self) -> None:
        """Drops the connections, by which the peers that still wait for this rank learn that it has given up."""
        if self._device == "cuda":
            self._group.abort()
        self._group = None

    def _new_group(self, store: dist.Store) -> Any:
        """`dist.new_group` takes only ranks of this process's own world."""
        if self._device == "cpu":
            return dist.ProcessGroupGloo(store, self.rank, self.size, self._timeout)
        # With this, a failure raises in `wait`. Otherwise a watchdog thread would end the process, a trainer's too.
        with patch.dict(os.environ, TORCH_NCCL_BLOCKING_WAIT="1"):
            return dist.ProcessGroupNCCL(store, self.rank, self.size, self._timeout)  # type: ignore[arg-type]


@contextmanager
def _as_broken() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo raises nothing more exact
        raise BridgeBroken(str(error)) from None
