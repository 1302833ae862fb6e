"""Triton kernels for one layer's attention in a decode step.

The cache is `[layers, planes, slots, KV heads, head size]`. It is freed while training and comes back at another
address, and a CUDA graph remembers addresses; so the kernels get a fixed `anchor` and read from `where` how far from
it the cache lies. A row's keys are read in two parts: its prompt's, once for a tile of the group's rows, and its own.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl_lite.models.architecture import Latent
from nemo_rl_lite.planning.layout import PAGE_TOKENS
from nemo_rl_lite.worker.generation import decode_state as decode_state
from nemo_rl_lite.worker.generation.decode_state import QueryTile

SHARED, OWN = tl.constexpr(decode_state.SHARED), tl.constexpr(decode_state.OWN)
MEMBERS, LEADS = tl.constexpr(decode_state.MEMBERS), tl.constexpr(decode_state.LEADS)
TILES, PAGE = tl.constexpr(decode_state.TILES), tl.constexpr(PAGE_TOKENS)
KEYS_PER_SPLIT = tl.constexpr(256)
"""Long contexts are cut into splits of at least this many keys, so that a few rows still keep the whole GPU busy."""
PROMPT_SPLITS, OWN_SPLITS = 8, 16
"""At most."""
PROMPT_PROGRAMS, OWN_PROGRAMS = 512, 1024
PROMPT_LAUNCH = {"BLOCK": 64, "num_warps": 8, "num_stages": 3}
OWN_LAUNCH = {"BLOCK": 64, "num_warps": 4, "num_stages": 3}
KEY_BLOCK_BYTES = 36 * 1024
"""Several blocks of keys are in shared memory at once."""


@dataclass(frozen=True)
class Step:
    """Where a decode step's rows have their keys."""

    anchor: Tensor
    where: Tensor
    slots: int
    state: Tensor
    tables: Tensor

    def at_plane(self, plane: int) -> tuple[Any, ...]:
        rows, width = self.tables.shape
        return self.anchor, self.where, plane, self.slots, self.state, rows, self.tables, width


def append(
    step: Step,
    layer: int,
    qkv: tuple[Tensor, Tensor, Tensor],
    frequencies: Tensor,
    norms: tuple[Tensor, Tensor] | None = None,
    epsilon: float = 0.0,
) -> Tensor:
    """Normalises and rotates the new queries and keys, caches the keys and values, and returns the queries.

    Queries come as [rows, KV heads, the heads that share one, size], and go as [rows, heads, size].
    """
    q, k, v = qkv
    rows, kv_heads, rep, size = q.shape
    rotated = q.new_empty(rows, kv_heads * rep, size)
    strides = *q.stride()[:3], *k.stride()[:2], *v.stride()[:2]
    sizes = rep, triton.next_power_of_2(rep), size, triton.next_power_of_2(size)
    norm = *(norms or (None, None)), epsilon
    _append[rows, kv_heads](*qkv, *strides, rotated, frequencies, *norm, *step.at_plane(2 * layer), *sizes, num_warps=1)
    return rotated


def append_latent(
    step: Step, layer: int, q: Tensor, vector: Tensor, frequencies: Tensor, latent: Latent, factor: float
) -> Tensor:
    """The same for latent attention, where a row has one `vector` for all heads and only its end is rotated."""
    rows, heads, _ = q.shape
    rotated = q.new_empty(q.shape)
    sizes = latent.rank, triton.next_power_of_2(latent.rank), latent.rope_size, triton.next_power_of_2(latent.rope_size)
    tensors = q.contiguous(), vector.contiguous(), rotated, frequencies
    _append_latent[rows, heads + 1](*tensors, factor, *step.at_plane(layer), *sizes, latent.interleaved, num_warps=1)
    return rotated


def attend(
    step: Step,
    layer: int,
    q: Tensor,
    tile: QueryTile,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    value_size: int | None = None,
) -> Tensor:
    """Attends to all that each row can see. With a `value_size`, the values are the start of the keys themselves."""
    rows, heads, key_size = q.shape
    size, groups = value_size or key_size, heads // tile.heads
    most = triton.cdiv(step.tables.shape[1] * PAGE_TOKENS, KEYS_PER_SPLIT.value)
    prompt_splits = min(most, PROMPT_SPLITS)
    own_splits = min(most, OWN_SPLITS, triton.cdiv(OWN_PROGRAMS, rows * groups))
    splits = prompt_splits + own_splits
    partial = q.new_empty(rows, heads, splits, size, dtype=torch.float32)
    lse = partial.new_empty(rows, heads, splits)
    common = q, partial, lse, scale, splits, *step.at_plane(layer if value_size else 2 * layer)
    shape = {"WINDOW": window or 0, "REP": tile.heads, "SIZE": size, "SIZE_PAD": _padded(size)}
    shape |= {"TAIL": key_size - size, "TAIL_PAD": _padded(key_size - size)}

    tile_programs = min(rows, triton.cdiv(PROMPT_PROGRAMS, groups * prompt_splits))
    launch = _fitted(PROMPT_LAUNCH, q)
    _attend_to_prompts[groups, tile_programs, prompt_splits](*common, QUERIES=_padded(tile.queries), **shape, **launch)
    _attend_to_own[groups, rows, own_splits](*common, QUERIES=_padded(tile.heads), **shape, **_fitted(OWN_LAUNCH, q))

    result = q.new_empty(rows, heads, size)
    counts = prompt_splits, own_splits, window or 0, triton.next_power_of_2(splits), size, _padded(size)
    _merge[heads, rows](partial, lse, result, sinks, step.state, *counts, num_warps=1)
    return result


def _padded(size: int) -> int:
    """`tl.dot` takes no side below 16."""
    return max(16, triton.next_power_of_2(size))


def _fitted(launch: dict[str, int], q: Tensor) -> dict[str, int]:
    """With fewer keys in a block where they are wide."""
    block = launch["BLOCK"]
    while block > 16 and block * 2 * q.shape[2] * q.element_size() > KEY_BLOCK_BYTES:
        block //= 2
    return launch | {"BLOCK": block}


@triton.jit
def _head_of_cache(anchor, where, plane, slots, head, heads, WIDTH: tl.constexpr):
    # Allocations are aligned, which lets the compiler read whole vectors.
    return anchor + tl.multiple_of(tl.load(where), 16) + (plane.to(tl.int64) * slots * heads + head) * WIDTH


@triton.jit
def _newest(state, rows, row, tables, width, frequencies, half, inside):
    """The slot of a row's new token, and the cosines and sines of its position."""
    shared, own = tl.load(state + SHARED * rows + row), tl.load(state + OWN * rows + row)
    page = tl.load(tables + row * width + tl.cdiv(shared, PAGE) + own // PAGE).to(tl.int64)
    angle = (shared + own).to(tl.float32) * tl.load(frequencies + half, inside, 0.0)
    return page * PAGE + own % PAGE, tl.cos(angle), tl.sin(angle)


@triton.jit
def _norm_and_rotate(source, target, mask, half, cos, sin, norm, epsilon, HALF: tl.constexpr):
    first, second = tl.load(source, mask, 0.0).to(tl.float32), tl.load(source + HALF, mask, 0.0).to(tl.float32)
    if norm is not None:
        dtype = target.dtype.element_ty  # rounded as in the trainer, where the norm is a kernel of its own
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + epsilon)
        first = (first * scale * tl.load(norm + half, half < HALF).to(tl.float32)).to(dtype).to(tl.float32)
        second = (second * scale * tl.load(norm + HALF + half, half < HALF).to(tl.float32)).to(dtype).to(tl.float32)
    tl.store(target, first * cos - second * sin, mask)
    tl.store(target + HALF, second * cos + first * sin, mask)


@triton.jit(do_not_specialize=["plane", "rows", "width"])
def _append(
    q, k, v, q_row, q_group, q_head, k_row, k_head, v_row, v_head, rotated, frequencies, q_norm, k_norm, epsilon,
    anchor, where, plane, slots, state, rows, tables, width,
    REP: tl.constexpr, REP_PAD: tl.constexpr, SIZE: tl.constexpr, SIZE_PAD: tl.constexpr,
):  # fmt: skip
    row, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    half, whole, rep = tl.arange(0, SIZE_PAD // 2)[None], tl.arange(0, SIZE_PAD), tl.arange(0, REP_PAD)[:, None]
    inside = half < SIZE // 2
    slot, cos, sin = _newest(state, rows, row, tables, width, frequencies, half, inside)
    source = q + row * q_row + head * q_group + rep * q_head + half
    target = rotated + ((row * heads + head) * REP + rep) * SIZE + half
    _norm_and_rotate(source, target, (rep < REP) & inside, half, cos, sin, q_norm, epsilon, SIZE // 2)

    key = _head_of_cache(anchor, where, plane, slots, head, heads, SIZE) + slot * heads * SIZE
    value = _head_of_cache(anchor, where, plane + 1, slots, head, heads, SIZE) + slot * heads * SIZE
    source = k + row * k_row + head * k_head + half
    _norm_and_rotate(source, key + half, inside, half, cos, sin, k_norm, epsilon, SIZE // 2)
    tl.store(value + whole, tl.load(v + row * v_row + head * v_head + whole, whole < SIZE), whole < SIZE)


@triton.jit(do_not_specialize=["plane", "rows", "width"])
def _append_latent(
    q, vector, rotated, frequencies, factor, anchor, where, plane, slots, state, rows, tables, width,
    RANK: tl.constexpr, RANK_PAD: tl.constexpr, ROPE: tl.constexpr, ROPE_PAD: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """One program for each head's query, and a last one for the vector."""
    row, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1) - 1
    plain, half = tl.arange(0, RANK_PAD), tl.arange(0, ROPE_PAD // 2)
    inside = half < ROPE // 2
    slot, cos, sin = _newest(state, rows, row, tables, width, frequencies, half, inside)
    if head < heads:
        source, target = q + (row * heads + head) * (RANK + ROPE), rotated + (row * heads + head) * (RANK + ROPE)
    else:
        source = vector + row * (RANK + ROPE)
        target = _head_of_cache(anchor, where, plane, slots, 0, 1, RANK + ROPE) + slot * (RANK + ROPE)
    tl.store(target + plain, tl.load(source + plain, plain < RANK), plain < RANK)
    pair = source + RANK + (2 * half if INTERLEAVED else half)
    first = tl.load(pair, inside).to(tl.float32) * factor
    second = tl.load(pair + (1 if INTERLEAVED else ROPE // 2), inside).to(tl.float32) * factor
    tl.store(target + RANK + half, first * cos - second * sin, inside)
    tl.store(target + RANK + ROPE // 2 + half, second * cos + first * sin, inside)


@triton.jit
def _splits_in_use(length, most, WINDOW: tl.constexpr):
    return tl.minimum(most, tl.cdiv(tl.minimum(length, WINDOW) if WINDOW else length, KEYS_PER_SPLIT))


@triton.jit(do_not_specialize=["splits", "plane", "rows", "width"])
def _attend_to_prompts(
    q, partial, partial_lse, scale, splits, anchor, where, plane, slots, state, rows, tables, width,
    WINDOW: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr, REP: tl.constexpr,
    SIZE: tl.constexpr, SIZE_PAD: tl.constexpr, TAIL: tl.constexpr, TAIL_PAD: tl.constexpr,
):  # fmt: skip
    """A graph's grid is fixed and the number of tiles is not, so each program takes several in turn."""
    for tile in range(tl.program_id(1), tl.load(state + TILES * rows).to(tl.int32), tl.num_programs(1)):
        row = tl.load(state + LEADS * rows + tile)
        shared, members = tl.load(state + SHARED * rows + row).to(tl.int32), tl.load(state + MEMBERS * rows + row)
        _attend_to_split(
            q, partial, partial_lse, scale, splits, tl.program_id(2), anchor, where, plane, slots,
            tables + row * width, shared, state + OWN * rows, shared, row, members.to(tl.int32),
            WINDOW, QUERIES, BLOCK, REP, SIZE, SIZE_PAD, TAIL, TAIL_PAD,
        )  # fmt: skip


@triton.jit(do_not_specialize=["splits", "plane", "rows", "width"])
def _attend_to_own(
    q, partial, partial_lse, scale, splits, anchor, where, plane, slots, state, rows, tables, width,
    WINDOW: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr, REP: tl.constexpr,
    SIZE: tl.constexpr, SIZE_PAD: tl.constexpr, TAIL: tl.constexpr, TAIL_PAD: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(1).to(tl.int64)
    table = tables + row * width + tl.cdiv(tl.load(state + SHARED * rows + row), PAGE)
    length = tl.load(state + OWN * rows + row).to(tl.int32) + 1
    place = splits - tl.num_programs(2) + tl.program_id(2)  # after the prompt's splits
    _attend_to_split(
        q, partial, partial_lse, scale, splits, place, anchor, where, plane, slots,
        table, length, state + OWN * rows, 0, row, 1,
        WINDOW, QUERIES, BLOCK, REP, SIZE, SIZE_PAD, TAIL, TAIL_PAD,
    )  # fmt: skip


@triton.jit
def _attend_to_split(
    q, partial, partial_lse, scale, splits, place, anchor, where, plane, slots,
    table, length, own_counts, keys_before_own, row, members,
    WINDOW: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr, REP: tl.constexpr,
    SIZE: tl.constexpr, SIZE_PAD: tl.constexpr, TAIL: tl.constexpr, TAIL_PAD: tl.constexpr,
):  # fmt: skip
    """`members` rows from `row` on, against one split of the `length` keys in `table`.

    A latent cache has one head and one plane: its values are `SIZE` numbers, and its keys these and a `TAIL`.
    """
    group, groups, split = tl.program_id(0), tl.num_programs(0), tl.program_id(2)
    in_use = _splits_in_use(length, tl.num_programs(2), WINDOW)
    if split < in_use:
        i, d, tail = tl.arange(0, QUERIES), tl.arange(0, SIZE_PAD)[None], tl.arange(0, TAIL_PAD)[None]
        query, real = ((row + i // REP) * groups + group) * REP + i % REP, i < members * REP
        query_at = q + query[:, None] * (SIZE + TAIL)
        queries = tl.load(query_at + d, real[:, None] & (d < SIZE), 0.0)
        if TAIL:
            query_tails = tl.load(query_at + SIZE + tail, real[:, None] & (tail < TAIL), 0.0)
            keys, stride = _head_of_cache(anchor, where, plane, slots, 0, 1, SIZE + TAIL), SIZE + TAIL
        else:
            keys, stride = _head_of_cache(anchor, where, plane, slots, group, groups, SIZE), groups * SIZE
            values = _head_of_cache(anchor, where, plane + 1, slots, group, groups, SIZE)
        unseen = tl.maximum(0, length - WINDOW) if WINDOW else 0
        share = tl.cdiv(length - unseen, in_use * BLOCK) * BLOCK
        stop = tl.minimum(length, unseen + (split + 1) * share)
        if WINDOW:
            oldest = tl.load(own_counts + row + i // REP, real, 0).to(tl.int32) + keys_before_own + 1 - WINDOW
        top, total = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
        out = tl.zeros([QUERIES, SIZE_PAD], tl.float32)
        for first in range(unseen + split * share, stop, BLOCK):
            at = first + tl.arange(0, BLOCK)
            slot = tl.load(table + at // PAGE, at < stop, 0).to(tl.int64) * PAGE + at % PAGE
            offsets, present = (slot * stride)[:, None], (at < stop)[:, None]
            block = tl.load(keys + offsets + d, present & (d < SIZE), 0.0)
            scores = tl.dot(queries, tl.trans(block), input_precision="ieee")
            if TAIL:
                tails = tl.load(keys + offsets + SIZE + tail, present & (tail < TAIL), 0.0)
                scores = tl.dot(query_tails, tl.trans(tails), scores, input_precision="ieee")
            else:
                block = tl.load(values + offsets + d, present & (d < SIZE), 0.0)
            scores = tl.where(at[None] < stop, scores * scale, float("-inf"))
            if WINDOW:
                scores = tl.where(at[None] >= oldest[:, None], scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
            out = tl.dot(weights.to(queries.dtype), block, out * decay[:, None], input_precision="ieee")
            top, total = new_top, total * decay + tl.sum(weights, 1)
        total = tl.maximum(total, 1e-30)  # a split in which the window leaves nothing
        target = query * splits + place
        tl.store(partial + target[:, None] * SIZE + d, out / total[:, None], real[:, None] & (d < SIZE))
        tl.store(partial_lse + target, top + tl.log(total), real)


@triton.jit(do_not_specialize=["prompt_splits", "own_splits"])
def _merge(
    partial, partial_lse, result, sinks, state, prompt_splits, own_splits,
    WINDOW: tl.constexpr, SPLITS_PAD: tl.constexpr, SIZE: tl.constexpr, SIZE_PAD: tl.constexpr,
):  # fmt: skip
    head, row, rows = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.num_programs(1)
    query, split, d = row * tl.num_programs(0) + head, tl.arange(0, SPLITS_PAD), tl.arange(0, SIZE_PAD)
    of_prompt = _splits_in_use(tl.load(state + SHARED * rows + row), prompt_splits, WINDOW)
    of_own = _splits_in_use(tl.load(state + OWN * rows + row) + 1, own_splits, WINDOW)
    written = (split < of_prompt) | ((split >= prompt_splits) & (split < prompt_splits + of_own))
    places = query * (prompt_splits + own_splits) + split
    lse = tl.load(partial_lse + places, written, float("-inf"))
    parts = tl.load(partial + places[:, None] * SIZE + d[None], written[:, None] & (d < SIZE)[None], 0.0)
    weights = tl.exp(lse - tl.max(lse))
    total = tl.sum(weights)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head).to(tl.float32) - tl.max(lse))
    tl.store(result + query * SIZE + d, tl.sum(parts * weights[:, None], 0) / total, d < SIZE)
