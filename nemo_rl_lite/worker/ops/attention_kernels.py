"""Attention of spans of queries over their keys, with its log-sum-exp so that two results can be merged.

Queries are `[spans.queries, heads, head size]`; keys and values are all that `spans.keys` may index.
`backward` takes the merged output and log-sum-exp, and adds to the keys' and values' gradients in place.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from nemo_rl_lite.planning.layout import TILE_QUERIES, ceil_div
from nemo_rl_lite.planning.packing import Spans, runs
from nemo_rl_lite.worker.ops.device import to_device
from nemo_rl_lite.worker.ops.torch_compat import (
    VarlenFlashAttention,
    cpu_flash_attention,
    cpu_flash_attention_backward,
)

TILE_SCORES = 2**18
"""How many scores one batch of tiles holds for each head."""


class FlashKernel:
    """PyTorch's FlashAttention, for bfloat16 on GPUs. Its causal mask puts the last query at the last key."""

    def __init__(
        self, spans: Spans, causal: bool, scale: float, device: torch.device, window: int | None = None
    ) -> None:
        def cu_seqlens(lengths: np.ndarray) -> Tensor:
            return to_device(np.r_[0, lengths.cumsum()].astype(np.int32), device)

        self.keys = to_device(spans.keys, device)
        self.flash = VarlenFlashAttention(
            cu_seqlens_q=cu_seqlens(spans.query_lengths),
            cu_seqlens_k=cu_seqlens(spans.key_lengths),
            # With one query in every span it would return the log-sum-exp in another shape.
            max_seqlen_q=max(2, int(spans.query_lengths.max())),
            max_seqlen_k=int(spans.key_lengths.max()),
            causal=causal,
            scale=scale,
            window=window,
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = self.flash.forward(q, k[self.keys], v[self.keys])
        return out, lse.T

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dk: Tensor, dv: Tensor
    ) -> Tensor:
        dq, span_dk, span_dv = self.flash.backward(dout, q, k[self.keys], v[self.keys], out, lse.T.contiguous())
        dk.index_add_(0, self.keys, span_dk.float())
        dv.index_add_(0, self.keys, span_dv.float())
        return dq


@dataclass(frozen=True)
class _Tiles:
    """Blocks of queries with their keys, padded to one shape by repeating the last of each."""

    queries: Tensor
    keys: Tensor
    visible_keys: Tensor
    """How many keys each query sees; 0 for a repeated one."""
    all_visible: bool
    """Whether no mask is needed. A tile of one query holds only the keys in its window."""
    real_indices: Tensor
    """Where the queries that are not repeats stand in the flattened tiles."""
    real_queries: Tensor


class TiledKernel:
    """Plain float32 matrix multiplies, on batches of tiles of like shape. Runs on any device."""

    def __init__(
        self,
        spans: Spans,
        causal: bool,
        scale: float,
        device: torch.device,
        window: int | None = None,
        soft_cap: float | None = None,
    ) -> None:
        self.scale = scale
        self.soft_cap = soft_cap
        self.window = window
        self.batches = list(_tile_batches(spans, causal, window, device))

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        kv_heads = k.shape[1]
        out = q.new_empty(q.shape)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        for tiles in self.batches:
            tile_q = _gather(q, tiles.queries, kv_heads)
            tile_k = _gather(k, tiles.keys, kv_heads)
            tile_v = _gather(v, tiles.keys, kv_heads)
            tile_out, tile_lse = self._forward(tile_q, tile_k, tile_v, self._mask(tiles, q.shape[1] // kv_heads))
            _scatter(out, tiles, tile_out)
            _scatter(lse[..., None], tiles, tile_lse[..., None])
        return out, lse

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dk: Tensor, dv: Tensor
    ) -> Tensor:
        kv_heads = k.shape[1]
        dq = q.new_empty(q.shape)
        for tiles in self.batches:
            tile_dq, tile_dk, tile_dv = self._backward(
                dout=_gather(dout, tiles.queries, kv_heads),
                q=_gather(q, tiles.queries, kv_heads),
                k=_gather(k, tiles.keys, kv_heads),
                v=_gather(v, tiles.keys, kv_heads),
                out=_gather(out, tiles.queries, kv_heads),
                lse=_gather(lse[..., None], tiles.queries, kv_heads)[..., 0],
                mask=self._mask(tiles, q.shape[1] // kv_heads),
            )
            _scatter(dq, tiles, tile_dq)
            dk.index_add_(0, tiles.keys.flatten(), tile_dk.transpose(1, 2).flatten(0, 1))
            dv.index_add_(0, tiles.keys.flatten(), tile_dv.transpose(1, 2).flatten(0, 1))
        return dq

    def _mask(self, tiles: _Tiles, heads_per_kv_head: int) -> Tensor | None:
        """Returns what to add to the scores, or None if every query sees every key."""
        if tiles.all_visible:
            return None
        columns = torch.arange(tiles.keys.shape[1], device=tiles.keys.device)
        visible_keys = tiles.visible_keys.repeat_interleave(heads_per_kv_head, 1)[:, None, :, None]
        is_masked = columns >= visible_keys
        if self.window:
            is_masked |= columns < visible_keys - self.window
        return torch.where(is_masked, -torch.inf, 0.0)

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        scores = _masked(self._scores(q, k), mask)
        max_score = scores.amax(-1, keepdim=True)
        total = scores.sub_(max_score).exp_().sum(-1, keepdim=True)
        return scores @ v / total, (max_score + total.log())[..., 0]

    def _backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, ...]:
        delta = (dout * out).sum(-1, keepdim=True)
        scores = self._scores(q, k)
        slope = self.scale * (1 - (scores / self.soft_cap).square()) if self.soft_cap else self.scale
        weights = _masked(scores, mask).sub_(lse[..., None]).exp_()
        dscores = (dout @ v.mT).sub_(delta).mul_(weights).mul_(slope)
        return dscores @ k, dscores.mT @ q, weights.mT @ dout

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        scores = (q * self.scale) @ k.mT
        return scores.div_(self.soft_cap).tanh_().mul_(self.soft_cap) if self.soft_cap else scores


class CpuFlashKernel(TiledKernel):
    """The same tiles, each by one call of PyTorch's FlashAttention for CPUs."""

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        return cpu_flash_attention(q, k, v, mask, self.scale)

    def _backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, ...]:
        return cpu_flash_attention_backward(dout, q, k, v, out, lse, mask, self.scale)


type Kernel = FlashKernel | TiledKernel


def _masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    return scores if mask is None else scores.add_(mask)


def _tile_batches(spans: Spans, causal: bool, window: int | None, device: torch.device) -> Iterator[_Tiles]:
    """Cuts the spans into tiles, whose height is their number of queries and whose width is their number of keys."""
    tile_counts = ceil_div(spans.query_lengths, TILE_QUERIES)
    span_of_tile = np.arange(len(tile_counts)).repeat(tile_counts)
    queries_before = runs(np.zeros_like(tile_counts), tile_counts) * TILE_QUERIES
    queries_left = spans.query_lengths[span_of_tile] - queries_before
    heights = np.minimum(queries_left, TILE_QUERIES)
    widths = spans.key_lengths[span_of_tile]
    if causal:
        widths = widths - (queries_left - heights)
    first_query = spans.query_lengths.cumsum()[span_of_tile] - queries_left
    first_key = (spans.key_lengths.cumsum() - spans.key_lengths)[span_of_tile]
    if window:
        out_of_window = np.maximum(0, widths - heights - window + 1)
        first_key = first_key + out_of_window
        widths = widths - out_of_window
    for batch in _batch_by_shape(heights, widths):
        height = heights[batch, None]
        width = widths[batch, None]
        query_offsets = np.arange(height.max())
        key_offsets = np.arange(width.max())
        queries = first_query[batch, None] + np.minimum(query_offsets, height - 1)
        keys = spans.keys[first_key[batch, None] + np.minimum(key_offsets, width - 1)]
        visible_keys = width - height + 1 + query_offsets if causal else width
        visible_keys = np.where(query_offsets < height, visible_keys, 0)
        yield _Tiles(
            queries=to_device(queries, device),
            keys=to_device(keys, device),
            visible_keys=to_device(visible_keys, device),
            all_visible=(visible_keys == width.max()).all(),
            real_indices=to_device(np.flatnonzero(visible_keys), device),
            real_queries=to_device(queries[visible_keys > 0], device),
        )


def _batch_by_shape(heights: np.ndarray, widths: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the indices of each batch's tiles, which are within a factor of two of each other in both sides."""
    # Tiny tiles cost more in calls than in padding, so they share one class.
    height_class, width_class = np.ceil(np.log2(np.maximum([heights, widths], 16))).astype(int)
    order = np.lexsort((widths, height_class, width_class))
    cuts = np.flatnonzero(np.diff(height_class[order]) | np.diff(width_class[order])) + 1
    for start, stop in pairwise([0, *cuts, len(order)]):
        alike = order[start:stop]
        scores = len(alike) * heights[alike].max() * widths[alike].max()
        batch_count = ceil_div(scores, TILE_SCORES)
        yield from np.array_split(alike, min(batch_count, len(alike)))


def _gather(x: Tensor, index: Tensor, kv_heads: int) -> Tensor:
    """Returns the tiles' tokens in float32, as [tiles, KV heads, tokens x the heads that share one, head size]."""
    gathered = x.index_select(0, index.flatten()).view(*index.shape, kv_heads, -1, x.shape[-1])
    return gathered.transpose(1, 2).flatten(2, 3).float()


def _scatter(target: Tensor, tiles: _Tiles, x: Tensor) -> None:
    """Writes the tiles' results, in `_gather`'s layout, to their queries."""
    by_query = x.unflatten(2, (tiles.queries.shape[1], -1)).transpose(1, 2).reshape(-1, *target.shape[1:])
    target.index_copy_(0, tiles.real_queries, by_query.index_select(0, tiles.real_indices).to(target.dtype))
