"""Attention of spans of queries over their keys, with its log-sum-exp so that two results can be merged.

Queries are `[spans.queries, heads, size]`; keys and values are all that `spans.keys` may index.
`backward` takes the merged output and log-sum-exp, and adds to the keys' and values' gradients in place.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from nemo_rl_lite.planning.layout import TILE_QUERIES
from nemo_rl_lite.planning.packing import Spans, runs

TILE_SCORES = 2**18
"""For each head, in one batch of tiles."""


class Flash:
    """PyTorch's FlashAttention, for bfloat16 on GPUs. Its causal mask puts the last query at the last key."""

    def __init__(
        self, spans: Spans, causal: bool, scale: float, device: torch.device, window: int | None = None
    ) -> None:
        self.keys = to_device(spans.keys, device)
        self.options = {"scale": scale} | ({"window_size_left": window - 1, "window_size_right": 0} if window else {})
        ends = [np.r_[0, lengths.cumsum()].astype(np.int32) for lengths in (spans.query_lengths, spans.key_lengths)]
        # With one query in every span it would return the log-sum-exp in another shape.
        longest = max(2, int(spans.query_lengths.max())), int(spans.key_lengths.max())
        self.shape = (*(to_device(end, device) for end in ends), *longest, 0.0, causal)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *self.dropout_state, _ = torch.ops.aten._flash_attention_forward(
            q, k[self.keys], v[self.keys], *self.shape, False, **self.options
        )
        return out, lse.T

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dk: Tensor, dv: Tensor
    ) -> Tensor:
        tensors = dout, q, k[self.keys], v[self.keys], out, lse.T.contiguous()
        dq, span_dk, span_dv = torch.ops.aten._flash_attention_backward(
            *tensors, *self.shape, *self.dropout_state, **self.options
        )
        dk.index_add_(0, self.keys, span_dk.float())
        dv.index_add_(0, self.keys, span_dv.float())
        return dq


@dataclass(frozen=True)
class _Tiles:
    """Blocks of queries with their keys, padded to one shape by repeating the last of each."""

    queries: Tensor
    keys: Tensor
    visible: Tensor
    """How many keys each query sees; 0 for a repeated one."""
    real_at: Tensor
    real_queries: Tensor


class Tiled:
    """Plain float32 matrix multiplies, on batches of tiles of like shape. Runs on any device."""

    def __init__(
        self, spans: Spans, causal: bool, scale: float, device: torch.device, window: int | None = None
    ) -> None:
        self.scale, self.window, tiles = scale, window, _tiles(spans, causal, window)
        self.batches = [_Tiles(*(to_device(array, device) for array in arrays)) for arrays in tiles]

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
        for tiles in self.batches:
            scores = self._scores(tiles, _take(q, tiles.queries, k), _take(k, tiles.keys, k))
            top = scores.amax(-1, keepdim=True)
            total = scores.sub_(top).exp_().sum(-1, keepdim=True)
            _put(out, tiles, scores @ _take(v, tiles.keys, k) / total)
            _put(lse[..., None], tiles, top + total.log())
        return out, lse

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dk: Tensor, dv: Tensor
    ) -> Tensor:
        dq, mean = q.new_empty(q.shape), (dout.float() * out).sum(-1, keepdim=True)
        for tiles in self.batches:
            tile_q, tile_dout, tile_mean, tile_lse = (
                _take(x, tiles.queries, k) for x in (q, dout, mean, lse[..., None])
            )
            tile_k, tile_v = _take(k, tiles.keys, k), _take(v, tiles.keys, k)
            weights = self._scores(tiles, tile_q, tile_k).sub_(tile_lse).exp_()
            dscores = (tile_dout @ tile_v.mT).sub_(tile_mean).mul_(weights).mul_(self.scale)
            _put(dq, tiles, dscores @ tile_k)
            dk.index_add_(0, tiles.keys.flatten(), (dscores.mT @ tile_q).transpose(1, 2).flatten(0, 1))
            dv.index_add_(0, tiles.keys.flatten(), (weights.mT @ tile_dout).transpose(1, 2).flatten(0, 1))
        return dq

    def _scores(self, tiles: _Tiles, q: Tensor, k: Tensor) -> Tensor:
        scores = (q * self.scale) @ k.mT
        columns, visible = torch.arange(k.shape[2], device=k.device), tiles.visible[:, None, :, None, None]
        hidden = columns >= visible
        if self.window:
            hidden |= columns < visible - self.window
        scores.unflatten(2, (tiles.queries.shape[1], -1)).masked_fill_(hidden, -torch.inf)
        return scores


type Kernel = Flash | Tiled


def to_device(array: np.ndarray, device: torch.device | str) -> Tensor:
    """Does not wait for the GPU, so that the next microbatch is packed while it works."""
    tensor = torch.from_numpy(array)
    return tensor if str(device) == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _tiles(spans: Spans, causal: bool, window: int | None) -> Iterator[tuple[np.ndarray, ...]]:
    blocks = -(-spans.query_lengths // TILE_QUERIES)
    span, offset = np.arange(len(blocks)).repeat(blocks), runs(0 * blocks, blocks) * TILE_QUERIES
    rest = spans.query_lengths[span] - offset
    heights = np.minimum(rest, TILE_QUERIES)
    widths = spans.key_lengths[span] - (rest - heights if causal else 0)
    first_query, first_key = (
        spans.query_lengths.cumsum()[span] - rest,
        (spans.key_lengths.cumsum() - spans.key_lengths)[span],
    )
    if window:
        unseen = np.maximum(0, widths - heights - window + 1)
        first_key, widths = first_key + unseen, widths - unseen
    # Tiles within a factor of two in each side share a shape. Tiny ones cost more in calls than in padding.
    size_class = np.ceil(np.log2(np.maximum([heights, widths], 16))).astype(int)
    order = np.lexsort((widths, *size_class))
    cuts = np.flatnonzero(np.diff(size_class[:, order]).any(0)) + 1
    for start, stop in pairwise([0, *cuts, len(order)]):
        alike = order[start:stop]
        batches = -(-len(alike) * heights[alike].max() * widths[alike].max() // TILE_SCORES)
        for chosen in np.array_split(alike, min(batches, len(alike))):
            height, width = heights[chosen, None], widths[chosen, None]
            rows, columns = np.arange(height.max()), np.arange(width.max())
            queries = first_query[chosen, None] + np.minimum(rows, height - 1)
            keys = spans.keys[first_key[chosen, None] + np.minimum(columns, width - 1)]
            visible = np.where(rows < height, width - height + 1 + rows if causal else width, 0)
            yield queries, keys, visible, np.flatnonzero(visible), queries[visible > 0]


def _take(x: Tensor, index: Tensor, k: Tensor) -> Tensor:
    """[tiles, KV heads, tokens x the heads that share one, size]"""
    taken = x.index_select(0, index.flatten()).view(*index.shape, k.shape[1], -1, x.shape[-1])
    return taken.transpose(1, 2).flatten(2, 3).float()


def _put(target: Tensor, tiles: _Tiles, x: Tensor) -> None:
    rows = x.unflatten(2, (tiles.queries.shape[1], -1)).transpose(1, 2).reshape(-1, *target.shape[1:])
    target.index_copy_(0, tiles.real_queries, rows.index_select(0, tiles.real_at).to(target.dtype))
