"""What a decode step knows of its sequences, as one integer array that a CUDA graph can read.

A sequence's prefix is the prompt that its group shares, less the last token. Its suffix is all that follows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nemo_rl_lite.planning.layout import TILE_QUERIES
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.generation.scheduler import SequenceState

# The fields of the array. These have an entry for each sequence:
PREFIX_LENGTH = 0
SUFFIX_LENGTH = 1
"""How many tokens of the suffix are in the KV cache."""
TILE_SIZE = 2
"""How many sequences are in the tile that starts at this one, or 0 if none starts here."""
TOKEN = 3
"""The token to feed."""
SEED = 4
LIVE = 5
"""0 for padding and, in a model with recurrent layers, for a sequence that has ended within this burst."""
STATE_SLOT = 6
REMAINING = 7
"""How many tokens the sequence could still sample when the burst began."""
# And these describe the tiles:
TILE_STARTS = 8
TILE_COUNT = 9
"""In its first entry."""
FIELD_COUNT = 10

# An MLA head is four times as wide as a usual one, as are some of Gemma 4's, so their tiles are smaller.
WIDE_HEAD = 256
MLA_TILE_HEADS = 16
WIDE_TILE_QUERIES = 32


@dataclass(frozen=True)
class QueryTile:
    """The queries that read a prefix's keys together: some heads, of some sequences of one group."""

    heads: int
    queries: int

    @classmethod
    def of_layers(cls, plan: Plan) -> list["QueryTile"]:
        """Returns a tile for each layer. All hold the same number of sequences."""
        model = plan.model
        shapes = [model.attention_shape(layer, plan.layout.tp) for layer in range(model.layers)]
        if model.latent:
            heads = max(count for count in range(1, MLA_TILE_HEADS + 1) if shapes[0].heads % count == 0)
            return [cls(heads, WIDE_TILE_QUERIES)] * model.layers
        sharing = [shape.heads // shape.kv_heads for shape in shapes]
        room = [WIDE_TILE_QUERIES if shape.head_size > WIDE_HEAD else TILE_QUERIES for shape in shapes]
        sequences = max(1, min(queries // heads for queries, heads in zip(room, sharing, strict=True)))
        return [cls(heads, heads * sequences) for heads in sharing]

    @property
    def sequences(self) -> int:
        return self.queries // self.heads


def decode_state(sequences: Sequence[SequenceState], batch_size: int, tile: QueryTile) -> np.ndarray:
    """Returns [fields, batch size], in which each sequence is about to be fed its last token."""
    state = np.zeros((FIELD_COUNT, batch_size), np.int64)
    count = len(sequences)
    state[PREFIX_LENGTH, :count] = [len(sequence.prompt.tokens) for sequence in sequences]
    state[SUFFIX_LENGTH, :count] = [len(sequence.tokens) - 1 for sequence in sequences]
    state[TOKEN, :count] = [sequence.tokens[-1] for sequence in sequences]
    state[SEED, :count] = [sequence.request.seed for sequence in sequences]
    state[LIVE, :count] = 1
    state[STATE_SLOT, :count] = [sequence.state_slot or 0 for sequence in sequences]
    state[REMAINING, :count] = [sequence.remaining for sequence in sequences]
    if sequences:
        groups = np.array([sequence.request.group for sequence in sequences])
        indices = np.arange(count)
        starts_group = np.r_[True, groups[1:] != groups[:-1]]
        index_in_group = indices - np.maximum.accumulate(indices * starts_group)
        tile_starts = np.flatnonzero(index_in_group % tile.sequences == 0)
        state[TILE_SIZE, tile_starts] = np.diff(tile_starts, append=count)
        state[TILE_STARTS, : len(tile_starts)] = tile_starts
        state[TILE_COUNT, 0] = len(tile_starts)
    return state
