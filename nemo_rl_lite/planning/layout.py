"""How the ranks divide the work, and the one padding rule that follows from it."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import lcm

import numpy as np

KERNEL_MULTIPLE = 16
"""Tensor cores and FP8 want each rank's token count to be a multiple of this."""
FP8_BLOCKS = {"tensorwise": 16, "delayed": 16, "mxfp8": 32, "blockwise": 128}
VOCAB_BLOCK = 128
"""Each TP rank holds whole blocks of the vocabulary."""
PAGE_TOKENS = 16
"""The KV cache is handed out in pages of this many tokens."""
TILE_QUERIES = 128
"""Attention takes this many queries at a time."""


def ceil_div[Size: (int, np.ndarray)](value: Size, divisor: int) -> Size:
    return -(-value // divisor)


def round_up[Size: (int, np.ndarray)](value: Size, multiple: int) -> Size:
    return ceil_div(value, multiple) * multiple


def pages_for[Size: (int, np.ndarray)](tokens: Size) -> Size:
    return ceil_div(tokens, PAGE_TOKENS)


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


@dataclass(frozen=True)
class Share:
    """The part of the cluster that the trainers or the samplers have."""

    nodes: int
    per_node: int
    first_node: int = 0

    def __str__(self) -> str:
        return f"{self.nodes} x {self.per_node}"

    @property
    def workers(self) -> int:
        return self.nodes * self.per_node

    def node_of(self, worker: int) -> int:
        return self.first_node + worker // self.per_node


@dataclass(frozen=True)
class Layout:
    """Ranks count through TP first, then CP, then DP, then PP, as Megatron's do."""

    tp: int = 1
    cp: int = 1
    dp: int = 1
    sp: bool = False
    pp: int = 1
    ep: int = 1
    """Takes no ranks of its own: it divides the experts among those of a stage."""

    def __str__(self) -> str:
        text = f"DP {self.dp} x CP {self.cp} x TP {self.tp}"
        if self.pp > 1:
            text = f"PP {self.pp} x {text}"
        if self.sp:
            text += " with SP"
        if self.ep > 1:
            text += f"; EP {self.ep}"
        return text

    @property
    def stage_size(self) -> int:
        return self.tp * self.cp * self.dp

    @property
    def world_size(self) -> int:
        return self.stage_size * self.pp

    @property
    def replicas(self) -> int:
        """The copies of the model that sample on their own. CP ranks share sequences only in training."""
        return self.dp * self.cp

    def ranks_of_replica(self, replica: int) -> list[int]:
        return self._ranks_of_every_stage(replica * self.tp, self.tp)

    def ranks_of_dp(self, dp_rank: int) -> list[int]:
        """Returns the ranks that train on one shard of a batch, with the last stage's first."""
        peers = self.tp * self.cp
        return self._ranks_of_every_stage(dp_rank * peers, peers)

    def _ranks_of_every_stage(self, first: int, count: int) -> list[int]:
        stages = reversed(range(self.pp))
        return [stage * self.stage_size + first + offset for stage in stages for offset in range(count)]

    def stages(self, layers: int) -> list[range]:
        """Returns each stage's layers. Spare ones go to the middle, since the ends hold the embedding and the head."""
        sizes = [layers // self.pp] * self.pp
        middle_first = [*range(1, self.pp - 1), 0]
        for stage in middle_first[: layers % self.pp]:
            sizes[stage] += 1
        ends = accumulate(sizes, initial=0)
        return [range(start, stop) for start, stop in pairwise(ends)]

    @property
    def sequence_shards(self) -> int:
        return self.tp if self.sp else 1

    @property
    def least_divisor(self) -> int:
        """CP cuts a sequence into 2*CP chunks, to even out causal attention; SP cuts each again."""
        return (2 * self.cp if self.cp > 1 else 1) * self.sequence_shards

    @property
    def divisor_derivation(self) -> str:
        cp = f"2 x CP {self.cp}" if self.cp > 1 else "1 (no CP)"
        tp = f"TP {self.tp} (SP on)" if self.sp else "1 (no SP)"
        return f"{cp} x {tp}"

    def padded_vocab_size(self, vocab_size: int) -> int:
        return round_up(vocab_size, VOCAB_BLOCK * self.tp)


@dataclass(frozen=True)
class Padding:
    """The multiples that sequences and microbatches are padded to."""

    divisor: int
    """Every sequence is padded to a multiple of this: `make_sequence_length_divisible_by`."""
    microbatch_multiple: int
    """Every microbatch, before it is split among ranks, is padded to a multiple of this."""

    @classmethod
    def resolve(cls, layout: Layout, divisor: int | None = None, fp8_recipe: str | None = None) -> "Padding":
        divisor = divisor or layout.least_divisor
        assert divisor % layout.least_divisor == 0
        rank_multiple = lcm(KERNEL_MULTIPLE, FP8_BLOCKS[fp8_recipe] if fp8_recipe else 1)
        return cls(divisor, lcm(divisor, rank_multiple * layout.cp * layout.sequence_shards))
