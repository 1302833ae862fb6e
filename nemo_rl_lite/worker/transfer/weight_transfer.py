"""One rank's side of a weight update. In each bucket every trainer rank sends to every sampler rank at once."""

from collections.abc import Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from nemo_rl_lite.planning.layout import ceil_div, round_up
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.interfaces import Meeting
from nemo_rl_lite.worker.backends import WeightPiece
from nemo_rl_lite.worker.transfer.bridge import Bridge, BridgeBroken
from nemo_rl_lite.worker.transfer.resharding import Box, Part, PartsByRank, choose_senders, into_buckets

ALIGNMENT = 16
"""Each part starts at a multiple of this many bytes, so that it can be viewed in any type."""

type Bucket = Sequence[Sequence[Part]]
"""The parts for each rank of the bridge."""


class WeightTransfer:
    """Sends if the plan trains, and otherwise receives. It connects and plans once for each meeting."""

    def __init__(self, plan: Plan, rank: int) -> None:
        self._plan = plan
        self._rank = rank
        self._meeting: Meeting | None = None
        self._bridge: Bridge | None = None
        self._buckets: list[Bucket] = []

    @torch.no_grad()
    def run(self, meeting: Meeting, pieces: Sequence[WeightPiece]) -> str | None:
        """Returns None, or why a peer was given up. A receiver's weights may then be of two versions."""
        try:
            if meeting != self._meeting:
                self._connect(meeting, pieces)
            for bucket in self._buckets:
                self._move(bucket, pieces)
        except BaseException as error:
            self._disconnect()
            if isinstance(error, BridgeBroken):
                return str(error)
            raise
        return None

    def _connect(self, meeting: Meeting, pieces: Sequence[WeightPiece]) -> None:
        self._disconnect()
        self._bridge = bridge = Bridge(self._plan, meeting, meeting.first_rank + self._rank)
        parts = self._plan_sending(bridge, pieces) if self._plan.trains else _plan_receiving(bridge, pieces)
        ranks = range(bridge.size)
        own_bytes = sum(part.bytes for part in chain.from_iterable(parts.values()))
        most_bytes = max(bridge.exchange(dict.fromkeys(ranks, own_bytes)).values())
        bucket_bytes = max(1, int(self._plan.settings.policy.generation.colocated.weight_bucket_mib * 2**20))
        count = ceil_div(most_bytes, bucket_bytes)
        self._buckets = list(zip(*(into_buckets(parts.get(rank, ()), count) for rank in ranks), strict=True))
        self._meeting = meeting

    def _plan_sending(self, bridge: Bridge, pieces: Sequence[WeightPiece]) -> PartsByRank:
        receivers = range(self._plan.layout.world_size, bridge.size)
        boxes = [Box.of(piece) for piece in pieces]
        bridge.exchange(dict.fromkeys(receivers, boxes))
        return bridge.exchange({})

    def _move(self, bucket: Bucket, pieces: Sequence[WeightPiece]) -> None:
        assert self._bridge
        sizes = [sum(round_up(part.bytes, ALIGNMENT) for part in parts) for parts in bucket]
        nothing = [0] * len(sizes)
        sent = torch.empty(sum(sizes) if self._plan.trains else 0, dtype=torch.uint8, device=self._plan.device)
        if self._plan.trains:
            for part, packed in _views(bucket, sent):
                packed.copy_(part.view_in(pieces))
            self._bridge.all_to_all(sent, sizes, nothing)
        else:
            for part, packed in _views(bucket, self._bridge.all_to_all(sent, nothing, sizes)):
                part.view_in(pieces).copy_(packed)

    def _disconnect(self) -> None:
        if self._bridge:
            self._bridge.close()
        self._bridge = None
        self._meeting = None


def _plan_receiving(bridge: Bridge, pieces: Sequence[WeightPiece]) -> PartsByRank:
    theirs, ours = choose_senders(bridge.exchange({}), pieces, bridge.rank)
    bridge.exchange(theirs)
    return ours


def _views(bucket: Bucket, buffer: Tensor) -> Iterator[tuple[Part, Tensor]]:
    start = 0
    for part in chain.from_iterable(bucket):
        yield part, buffer[start : start + part.bytes].view(part.dtype).view(part.shape)
        start += round_up(part.bytes, ALIGNMENT)
