"""Triton kernels for one layer's attention in a decode step.

A sequence's keys are read in two parts: its prefix's, once for a tile of the group's sequences, and its suffix's. In
the kernels, `REP` is the number of query heads that read the same keys.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl_lite.planning.layout import PAGE_TOKENS
from nemo_rl_lite.worker.generation import decode_state
from nemo_rl_lite.worker.generation.decode_state import QueryTile
from nemo_rl_lite.worker.generation.kv_cache_kernels import (
    PAGE,
    PREFIX_LENGTH,
    SUFFIX_LENGTH,
    DecodeStep,
    head_of_cache,
)

TILE_SIZE = tl.constexpr(decode_state.TILE_SIZE)
TILE_STARTS = tl.constexpr(decode_state.TILE_STARTS)
TILE_COUNT = tl.constexpr(decode_state.TILE_COUNT)
KEYS_PER_SPLIT = tl.constexpr(256)
"""Long contexts are cut into splits of at least this many keys, so that a small batch still keeps the GPU busy."""
MAX_PREFIX_SPLITS = 8
MAX_SUFFIX_SPLITS = 16
PREFIX_PROGRAMS = 512
SUFFIX_PROGRAMS = 1024
MAX_KEY_BLOCK = 64
KEY_BLOCK_BYTES = 36 * 1024
"""Several blocks of keys are in shared memory at once."""


def attend(
    step: DecodeStep,
    start: int,
    q: Tensor,
    tile: QueryTile,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    value_size: int | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    """Attends to all that each sequence can see. With a `value_size`, the values are the start of the keys (MLA)."""
    batch_size, heads, key_size = q.shape
    size = value_size or key_size
    groups = heads // tile.heads
    useful_splits = triton.cdiv(step.page_tables.shape[1] * PAGE_TOKENS, KEYS_PER_SPLIT.value)
    prefix_splits = min(useful_splits, MAX_PREFIX_SPLITS)
    suffix_splits = min(useful_splits, MAX_SUFFIX_SPLITS, triton.cdiv(SUFFIX_PROGRAMS, batch_size * groups))
    splits = prefix_splits + suffix_splits
    partial = q.new_empty(batch_size, heads, splits, size, dtype=torch.float32)
    partial_lse = partial.new_empty(batch_size, heads, splits)
    common = step.kernel_arguments(start) | {
        "WINDOW": window or 0,
        "SOFT_CAP": float(soft_cap or 0),
        "BLOCK": _key_block(q),
        "REP": tile.heads,
        "SIZE": size,
        "SIZE_PAD": _padded(size),
        "TAIL": key_size - size,
        "TAIL_PAD": _padded(key_size - size),
        "num_stages": 3,
    }

    tile_programs = min(batch_size, triton.cdiv(PREFIX_PROGRAMS, groups * prefix_splits))
    _attend_to_prefixes[groups, tile_programs, prefix_splits](
        q, partial, partial_lse, scale, splits, QUERIES=_padded(tile.queries), num_warps=8, **common
    )
    _attend_to_suffixes[groups, batch_size, suffix_splits](
        q, partial, partial_lse, scale, splits, QUERIES=_padded(tile.heads), num_warps=4, **common
    )

    result = q.new_empty(batch_size, heads, size)
    _merge[heads, batch_size](
        partial, partial_lse, result, sinks, step.state, prefix_splits, suffix_splits,
        WINDOW=window or 0, SPLITS_PAD=triton.next_power_of_2(splits), SIZE=size, SIZE_PAD=_padded(size), num_warps=1,
    )  # fmt: skip
    return result


def _padded(size: int) -> int:
    """Rounds up to a power of two. `tl.dot` takes no side below 16."""
    return max(16, triton.next_power_of_2(size))


def _key_block(q: Tensor) -> int:
    """Returns how many keys a program reads at once: fewer where they are wide."""
    block = MAX_KEY_BLOCK
    while block > 16 and block * 2 * q.shape[2] * q.element_size() > KEY_BLOCK_BYTES:
        block //= 2
    return block


@triton.jit
def _splits_in_use(length, max_splits, WINDOW: tl.constexpr):
    return tl.minimum(max_splits, tl.cdiv(tl.minimum(length, WINDOW) if WINDOW else length, KEYS_PER_SPLIT))


@triton.jit(do_not_specialize=["splits", "start", "batch_size", "table_width"])
def _attend_to_prefixes(
    q, partial, partial_lse, scale, splits,
    anchor, cache_offset, start, slots, state, batch_size, page_tables, table_width,
    WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr, REP: tl.constexpr,
    SIZE: tl.constexpr, SIZE_PAD: tl.constexpr, TAIL: tl.constexpr, TAIL_PAD: tl.constexpr,
):  # fmt: skip
    """Takes several tiles in turn in each program, since a graph's grid is fixed and the number of tiles is not."""
    for tile in range(tl.program_id(1), tl.load(state + TILE_COUNT * batch_size).to(tl.int32), tl.num_programs(1)):
        seq = tl.load(state + TILE_STARTS * batch_size + tile)
        prefix_length = tl.load(state + PREFIX_LENGTH * batch_size + seq).to(tl.int32)
        tile_size = tl.load(state + TILE_SIZE * batch_size + seq)
        _attend_to_split(
            q, partial, partial_lse, scale, splits, tl.program_id(2), anchor, cache_offset, start, slots,
            page_tables + seq * table_width, prefix_length, state + SUFFIX_LENGTH * batch_size, prefix_length,
            seq, tile_size.to(tl.int32),
            WINDOW, SOFT_CAP, QUERIES, BLOCK, REP, SIZE, SIZE_PAD, TAIL, TAIL_PAD,
        )  # fmt: skip


@triton.jit(do_not_specialize=["splits", "start", "batch_size", "table_width"])
def _attend_to_suffixes(
    q, partial, partial_lse, scale, splits,
    anchor, cache_offset, start, slots, state, batch_size, page_tables, table_width,
    WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr, REP: tl.constexpr,
    SIZE: tl.constexpr, SIZE_PAD: tl.constexpr, TAIL: tl.constexpr, TAIL_PAD: tl.constexpr,
):  # fmt: skip
    seq = tl.program_id(1).to(tl.int64)
    page_table = page_tables + seq * table_width + tl.cdiv(tl.load(state + PREFIX_LENGTH * batch_size + seq), PAGE)
    length = tl.load(state + SUFFIX_LENGTH * batch_size + seq).to(tl.int32) + 1
    split_index = splits - tl.num_programs(2) + tl.program_id(2)  # after the prefix's splits
    _attend_to_split(
        q, partial, partial_lse, scale, splits, split_index, anchor, cache_offset, start, slots,
        page_table, length, state + SUFFIX_LENGTH * batch_size, 0, seq, 1,
        WINDOW, SOFT_CAP, QUERIES, BLOCK, REP, SIZE, SIZE_PAD, TAIL, TAIL_PAD,
    )  # fmt: skip


@triton.jit
def _attend_to_split(
    q, partial, partial_lse, scale, splits, split_index, anchor, cache_offset, start, slots,
    page_table, length, suffix_lengths, keys_before_suffix, seq, tile_size,
    WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr, REP: tl.constexpr,
    SIZE: tl.constexpr, SIZE_PAD: tl.constexpr, TAIL: tl.constexpr, TAIL_PAD: tl.constexpr,
):  # fmt: skip
    """Attends from `tile_size` sequences, starting at `seq`, to one split of the `length` keys in `page_table`.

    MLA's cache has one head and one plane: its values are `SIZE` numbers, and its keys these and a `TAIL`.
    """
    group = tl.program_id(0)
    groups = tl.num_programs(0)
    split = tl.program_id(2)
    in_use = _splits_in_use(length, tl.num_programs(2), WINDOW)
    if split < in_use:
        i = tl.arange(0, QUERIES)
        d = tl.arange(0, SIZE_PAD)[None]
        tail = tl.arange(0, TAIL_PAD)[None]
        query = ((seq + i // REP) * groups + group) * REP + i % REP
        real = i < tile_size * REP
        query_pointer = q + query[:, None] * (SIZE + TAIL)
        queries = tl.load(query_pointer + d, real[:, None] & (d < SIZE), 0.0)
        if TAIL:
            query_tails = tl.load(query_pointer + SIZE + tail, real[:, None] & (tail < TAIL), 0.0)
            keys = head_of_cache(anchor, cache_offset, start, slots, 0, SIZE + TAIL)
            stride = SIZE + TAIL
        else:
            keys = head_of_cache(anchor, cache_offset, start, slots, group, SIZE)
            stride = groups * SIZE
            values = head_of_cache(anchor, cache_offset, start + groups * SIZE, slots, group, SIZE)
        first_visible = tl.maximum(0, length - WINDOW) if WINDOW else 0
        split_length = tl.cdiv(length - first_visible, in_use * BLOCK) * BLOCK
        stop = tl.minimum(length, first_visible + (split + 1) * split_length)
        if WINDOW:
            oldest = tl.load(suffix_lengths + seq + i // REP, real, 0).to(tl.int32) + keys_before_suffix + 1 - WINDOW
        running_max = tl.full([QUERIES], -1e30, tl.float32)
        total = tl.zeros([QUERIES], tl.float32)
        out = tl.zeros([QUERIES, SIZE_PAD], tl.float32)
        for first in range(first_visible + split * split_length, stop, BLOCK):
            key_index = first + tl.arange(0, BLOCK)
            slot = tl.load(page_table + key_index // PAGE, key_index < stop, 0).to(tl.int64) * PAGE + key_index % PAGE
            offsets = (slot * stride)[:, None]
            present = (key_index < stop)[:, None]
            block = tl.load(keys + offsets + d, present & (d < SIZE), 0.0)
            scores = tl.dot(queries, tl.trans(block), input_precision="ieee")
            if TAIL:
                tails = tl.load(keys + offsets + SIZE + tail, present & (tail < TAIL), 0.0)
                scores = tl.dot(query_tails, tl.trans(tails), scores, input_precision="ieee")
            else:
                block = tl.load(values + offsets + d, present & (d < SIZE), 0.0)
            scores *= scale
            if SOFT_CAP > 0:
                scores = SOFT_CAP * (2 * tl.sigmoid(scores * (2 / SOFT_CAP)) - 1)  # which is tanh
            scores = tl.where(key_index[None] < stop, scores, float("-inf"))
            if WINDOW:
                scores = tl.where(key_index[None] >= oldest[:, None], scores, float("-inf"))
            new_max = tl.maximum(running_max, tl.max(scores, 1))
            weights = tl.exp(scores - new_max[:, None])
            decay = tl.exp(running_max - new_max)
            out = tl.dot(weights.to(queries.dtype), block, out * decay[:, None], input_precision="ieee")
            running_max = new_max
            total = total * decay + tl.sum(weights, 1)
        total = tl.maximum(total, 1e-30)  # a split in which the window leaves nothing
        target = query * splits + split_index
        tl.store(partial + target[:, None] * SIZE + d, out / total[:, None], real[:, None] & (d < SIZE))
        tl.store(partial_lse + target, running_max + tl.log(total), real)


@triton.jit(do_not_specialize=["prefix_splits", "suffix_splits"])
def _merge(
    partial, partial_lse, result, sinks, state, prefix_splits, suffix_splits,
    WINDOW: tl.constexpr, SPLITS_PAD: tl.constexpr, SIZE: tl.constexpr, SIZE_PAD: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    seq = tl.program_id(1).to(tl.int64)
    batch_size = tl.num_programs(1)
    query = seq * tl.num_programs(0) + head
    split = tl.arange(0, SPLITS_PAD)
    d = tl.arange(0, SIZE_PAD)
    prefix_splits_used = _splits_in_use(tl.load(state + PREFIX_LENGTH * batch_size + seq), prefix_splits, WINDOW)
    suffix_splits_used = _splits_in_use(tl.load(state + SUFFIX_LENGTH * batch_size + seq) + 1, suffix_splits, WINDOW)
    written = (split < prefix_splits_used) | ((split >= prefix_splits) & (split < prefix_splits + suffix_splits_used))
    split_indices = query * (prefix_splits + suffix_splits) + split
    lse = tl.load(partial_lse + split_indices, written, float("-inf"))
    parts = tl.load(partial + split_indices[:, None] * SIZE + d[None], written[:, None] & (d < SIZE)[None], 0.0)
    weights = tl.exp(lse - tl.max(lse))
    total = tl.sum(weights)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head).to(tl.float32) - tl.max(lse))
    tl.store(result + query * SIZE + d, tl.sum(parts * weights[:, None], 0) / total, d < SIZE)
