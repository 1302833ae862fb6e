"""Works out which trainer rank sends which part of which tensor to a sampler rank, and in which bucket.

Both sides describe their weights as boxes within whole tensors, so a transfer is the loading of a checkpoint that lies
in the trainers' memory, and torch's planner for that finds the overlaps. Megatron's own resharding needs its modules on
both sides, which the DTensor backend and our adapters do not have.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from nemo_rl_lite.planning.layout import ceil_div
from nemo_rl_lite.worker.backends import WeightPiece


class Box(NamedTuple):
    """Where a `WeightPiece` lies."""

    name: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, piece: WeightPiece) -> "Box":
        return cls(piece.name, piece.offset, tuple(piece.tensor.shape))

    def as_chunk(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(torch.Size(self.offset), torch.Size(self.shape))


@dataclass(frozen=True)
class Part:
    """A box within one of a rank's pieces, which travels in the receiver's type."""

    piece: int
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def rows(self, first: int, count: int) -> "Part":
        return replace(self, offset=(self.offset[0] + first, *self.offset[1:]), shape=(count, *self.shape[1:]))

    def view_in(self, pieces: Sequence[WeightPiece]) -> Tensor:
        spans = [slice(start, start + length) for start, length in zip(self.offset, self.shape, strict=True)]
        return pieces[self.piece].tensor[tuple(spans)]


type PartsByRank = dict[int, list[Part]]


def choose_senders(
    offers: Mapping[int, Sequence[Box]], pieces: Sequence[WeightPiece], receiver: int
) -> tuple[PartsByRank, PartsByRank]:
    """Returns what each trainer rank is to send, as parts of its own pieces, and the same as parts of `pieces`."""
    holders: dict[str, dict[Box, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
    for rank, boxes in offers.items():
        for index, box in enumerate(boxes):
            holders[box.name][box].append((rank, index))
    theirs: PartsByRank = defaultdict(list)
    ours: PartsByRank = defaultdict(list)
    turns = count(receiver)  # ranks that hold the same box take turns, so that all of them send
    for index, piece in enumerate(pieces):
        boxes = list(holders[piece.name])
        dtype = piece.tensor.dtype
        stored = TensorStorageMetadata(TensorProperties(dtype), torch.Size(), [box.as_chunk() for box in boxes])
        overlaps = create_read_items_for_chunk_list(piece.name, stored, [Box.of(piece).as_chunk()])
        covered = sum(prod(overlap.lengths) for overlap in overlaps)
        assert covered == piece.tensor.numel(), f"The trainers do not hold all of {piece.name} exactly once."
        for overlap in overlaps:
            assert overlap.storage_index.index is not None
            candidates = holders[piece.name][boxes[overlap.storage_index.index]]
            rank, their_index = candidates[next(turns) % len(candidates)]
            shape = tuple(overlap.lengths)
            theirs[rank].append(Part(their_index, tuple(overlap.storage_offsets), shape, dtype))
            ours[rank].append(Part(index, tuple(overlap.dest_offsets), shape, dtype))
    return dict(theirs), dict(ours)


def into_buckets(parts: Sequence[Part], count: int) -> list[list[Part]]:
    """Cuts one pair of ranks' parts into buckets of the same size, to within a row. Both ranks cut alike."""
    buckets: list[list[Part]] = [[] for _ in range(count)]
    bucket_bytes = ceil_div(sum(part.bytes for part in parts), count)
    placed_bytes = 0
    for part in parts:
        row_bytes = part.bytes // part.shape[0]
        row = 0
        while row < part.shape[0]:
            bucket, used_bytes = divmod(placed_bytes, bucket_bytes)
            rows = min(part.shape[0] - row, ceil_div(bucket_bytes - used_bytes, row_bytes))
            buckets[bucket].append(part.rows(row, rows))
            row += rows
            placed_bytes += rows * row_bytes
    return buckets
