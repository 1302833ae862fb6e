"""What a decode step knows of its rows, as one integer array that a CUDA graph can read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nemo_rl_lite.planning.layout import TILE_QUERIES
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.generation.scheduler import SequenceState

STATE = SHARED, OWN, MEMBERS, TOKEN, SEED, LIVE, LEADS, TILES = range(8)
"""For each row: its prompt's tokens in the cache; its own; the rows of the tile that it leads, or 0 if an earlier row
leads it; the token to feed; its seed; 0 if it is padding. Then each tile's first row, and the number of tiles."""
LATENT_TILE_HEADS, LATENT_TILE_QUERIES = 16, 32
"""A latent head is four times as wide as a usual one."""


@dataclass(frozen=True)
class QueryTile:
    """The queries that read a prompt's keys together: some heads, of some rows of one group."""

    heads: int
    queries: int

    @classmethod
    def of(cls, plan: Plan) -> "QueryTile":
        heads = plan.model.heads // plan.layout.tp
        if plan.model.latent:
            return cls(max(one for one in range(1, LATENT_TILE_HEADS + 1) if heads % one == 0), LATENT_TILE_QUERIES)
        _, kv_heads, _ = plan.model.cache_shape(plan.layout.tp)
        return cls(heads // kv_heads, max(TILE_QUERIES, heads // kv_heads))

    @property
    def rows(self) -> int:
        return self.queries // self.heads


def decode_state(rows: Sequence[SequenceState], fed: Sequence[int], size: int, tile: QueryTile) -> np.ndarray:
    """[STATE, size], in which each row is about to be fed its token number `fed`."""
    state, count = np.zeros((len(STATE), size), np.int64), len(rows)
    state[SHARED, :count] = [len(row.prompt.tokens) for row in rows]
    state[OWN, :count] = fed
    state[TOKEN, :count] = [row.tokens[at] for row, at in zip(rows, fed, strict=True)]
    state[SEED, :count] = [row.request.seed for row in rows]
    state[LIVE, :count] = 1
    if rows:
        groups, index = np.array([row.request.group for row in rows]), np.arange(count)
        starts_group = np.r_[True, groups[1:] != groups[:-1]]
        place_in_group = index - np.maximum.accumulate(index * starts_group)
        leads = np.flatnonzero(place_in_group % tile.rows == 0)
        state[MEMBERS, leads] = np.diff(leads, append=count)
        state[LEADS, : len(leads)] = leads
        state[TILES, 0] = len(leads)
    return state
