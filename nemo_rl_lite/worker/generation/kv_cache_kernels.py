"""Triton kernels that write a decode step's new token to one layer of the `KVCache`, after its norms and RoPE.

They find the cache through its `anchor` and `cache_offset`. In the kernels, `REP` is the number of query heads that
read the same keys.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from nemo_rl_lite.models.architecture import Latent
from nemo_rl_lite.planning.layout import PAGE_TOKENS
from nemo_rl_lite.worker.generation import decode_state

PREFIX_LENGTH = tl.constexpr(decode_state.PREFIX_LENGTH)
SUFFIX_LENGTH = tl.constexpr(decode_state.SUFFIX_LENGTH)
PAGE = tl.constexpr(PAGE_TOKENS)


@dataclass(frozen=True)
class DecodeStep:
    """Where a decode step's sequences have their keys."""

    anchor: Tensor
    cache_offset: Tensor
    slots: int
    state: Tensor
    page_tables: Tensor

    def kernel_arguments(self, start: int) -> dict[str, Any]:
        """Returns what every kernel needs to find the layer that has this one of the cache's `starts`."""
        batch_size, table_width = self.page_tables.shape
        return vars(self) | {"start": start, "batch_size": batch_size, "table_width": table_width}


def append(
    step: DecodeStep,
    start: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    frequencies: Tensor,
    factor: float,
    qk_norms: tuple[Tensor, Tensor] | None = None,
    epsilon: float = 0.0,
) -> Tensor:
    """Normalises and rotates the new queries and keys, caches the keys and values, and returns the queries.

    Queries come as [sequences, KV heads, the heads that share one, size], and go as [sequences, heads, size].
    """
    batch_size, kv_heads, rep, size = q.shape
    q_norm, k_norm = qk_norms or (None, None)
    rotated = q.new_empty(batch_size, kv_heads * rep, size)
    _append[batch_size, kv_heads](
        q, k, v, q.stride(0), q.stride(1), q.stride(2), k.stride(0), k.stride(1), v.stride(0), v.stride(1),
        rotated, frequencies, factor, q_norm, k_norm, epsilon, **step.kernel_arguments(start),
        REP=rep, REP_PAD=triton.next_power_of_2(rep), SIZE=size, SIZE_PAD=triton.next_power_of_2(size),
        HALF=len(frequencies), num_warps=1,
    )  # fmt: skip
    return rotated


def append_latent(
    step: DecodeStep, start: int, q: Tensor, latent: Tensor, frequencies: Tensor, mla: Latent, factor: float
) -> Tensor:
    """Does `append` for MLA, where a token has one `latent` vector for all heads and only its end is rotated."""
    batch_size, heads, _ = q.shape
    rotated = q.new_empty(q.shape)
    _append_latent[batch_size, heads + 1](
        q.contiguous(), latent.contiguous(), rotated, frequencies, factor, **step.kernel_arguments(start),
        RANK=mla.rank, RANK_PAD=triton.next_power_of_2(mla.rank),
        ROPE=mla.rope_size, ROPE_PAD=triton.next_power_of_2(mla.rope_size),
        INTERLEAVED=mla.interleaved, num_warps=1,
    )  # fmt: skip
    return rotated


@triton.jit
def head_of_cache(anchor, cache_offset, start, slots, head, WIDTH: tl.constexpr):
    # Allocations are aligned, which lets the compiler read whole vectors.
    return anchor + tl.multiple_of(tl.load(cache_offset), 16) + start.to(tl.int64) * slots + head * WIDTH


@triton.jit
def _new_token(state, batch_size, seq, page_tables, table_width, frequencies, half, inside):
    """Returns the slot of a sequence's new token, and the cosines and sines of its position."""
    prefix_length = tl.load(state + PREFIX_LENGTH * batch_size + seq)
    suffix_length = tl.load(state + SUFFIX_LENGTH * batch_size + seq)
    page = tl.load(page_tables + seq * table_width + tl.cdiv(prefix_length, PAGE) + suffix_length // PAGE).to(tl.int64)
    angle = (prefix_length + suffix_length).to(tl.float32) * tl.load(frequencies + half, inside, 0.0)
    return page * PAGE + suffix_length % PAGE, tl.cos(angle), tl.sin(angle)


@triton.jit
def _norm_and_rotate(source, target, mask, d, cos, sin, norm, epsilon, SIZE: tl.constexpr, HALF: tl.constexpr):
    """RoPE turns each of a head's first `2 * HALF` numbers with its partner. Beyond those, `cos` is 1 and `sin` 0."""
    partner = tl.where(d < HALF, d + HALF, d - HALF)
    own = tl.load(source + d, mask, 0.0).to(tl.float32)
    other = tl.load(source + partner, mask, 0.0).to(tl.float32)
    if norm is not None:
        dtype = target.dtype.element_ty  # rounded as in the trainer, where the norm is a kernel of its own
        scale = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + epsilon)
        own = (own * scale * tl.load(norm + d, d < SIZE).to(tl.float32)).to(dtype).to(tl.float32)
        other = (other * scale * tl.load(norm + partner, d < SIZE).to(tl.float32)).to(dtype).to(tl.float32)
    tl.store(target + d, own * cos + other * tl.where(d < HALF, -sin, sin), mask)


@triton.jit(do_not_specialize=["start", "batch_size", "table_width"])
def _append(
    q, k, v, q_stride, q_group_stride, q_head_stride, k_stride, k_head_stride, v_stride, v_head_stride,
    rotated, frequencies, factor, q_norm, k_norm, epsilon,
    anchor, cache_offset, start, slots, state, batch_size, page_tables, table_width,
    REP: tl.constexpr, REP_PAD: tl.constexpr, SIZE: tl.constexpr, SIZE_PAD: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    seq = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    d = tl.arange(0, SIZE_PAD)[None]
    rep = tl.arange(0, REP_PAD)[:, None]
    is_turned = d < 2 * HALF
    half = tl.where(d < HALF, d, d - HALF)
    slot, cos, sin = _new_token(state, batch_size, seq, page_tables, table_width, frequencies, half, is_turned)
    cos = tl.where(is_turned, cos * factor, 1.0)
    sin *= factor
    source = q + seq * q_stride + head * q_group_stride + rep * q_head_stride
    target = rotated + ((seq * heads + head) * REP + rep) * SIZE
    _norm_and_rotate(source, target, (rep < REP) & (d < SIZE), d, cos, sin, q_norm, epsilon, SIZE, HALF)

    key = head_of_cache(anchor, cache_offset, start, slots, head, SIZE) + slot * heads * SIZE
    value = head_of_cache(anchor, cache_offset, start + heads * SIZE, slots, head, SIZE) + slot * heads * SIZE
    source = k + seq * k_stride + head * k_head_stride
    _norm_and_rotate(source, key, d < SIZE, d, cos, sin, k_norm, epsilon, SIZE, HALF)
    value_source = v + seq * v_stride + head * v_head_stride + d
    tl.store(value + d, tl.load(value_source, d < SIZE), d < SIZE)


@triton.jit(do_not_specialize=["start", "batch_size", "table_width"])
def _append_latent(
    q, latent, rotated, frequencies, factor,
    anchor, cache_offset, start, slots, state, batch_size, page_tables, table_width,
    RANK: tl.constexpr, RANK_PAD: tl.constexpr, ROPE: tl.constexpr, ROPE_PAD: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """Runs as one program for each head's query, and a last one for the latent vector."""
    seq = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    heads = tl.num_programs(1) - 1
    nope = tl.arange(0, RANK_PAD)
    half = tl.arange(0, ROPE_PAD // 2)
    inside = half < ROPE // 2
    slot, cos, sin = _new_token(state, batch_size, seq, page_tables, table_width, frequencies, half, inside)
    if head < heads:
        source = q + (seq * heads + head) * (RANK + ROPE)
        target = rotated + (seq * heads + head) * (RANK + ROPE)
    else:
        source = latent + seq * (RANK + ROPE)
        target = head_of_cache(anchor, cache_offset, start, slots, 0, RANK + ROPE) + slot * (RANK + ROPE)
    tl.store(target + nope, tl.load(source + nope, nope < RANK), nope < RANK)
    pair = source + RANK + (2 * half if INTERLEAVED else half)
    first = tl.load(pair, inside).to(tl.float32) * factor
    second = tl.load(pair + (1 if INTERLEAVED else ROPE // 2), inside).to(tl.float32) * factor
    tl.store(target + RANK + half, first * cos - second * sin, inside)
    tl.store(target + RANK + ROPE // 2 + half, second * cos + first * sin, inside)
