"""Triton kernels for the steps between a layer's matrix multiplies. Each reads and writes its tensors once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

ELEMENTS = 1024
"""For one program."""


class SwiGLU(torch.autograd.Function):
    """`layers.SwiGLU`. It keeps only its input for the backward pass."""

    @staticmethod
    def forward(ctx: Any, both: Tensor, clamp: float | None, gate_scale: float) -> Tensor:
        both = both.contiguous()
        ctx.save_for_backward(both)
        ctx.constants = clamp or 0.0, gate_scale
        out = both.new_empty(*both.shape[:-1], both.shape[-1] // 2)
        _swiglu[_row_grid(out)](both, out, out.shape[-1], *ctx.constants, ELEMENTS)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None]:
        [both] = ctx.saved_tensors
        dboth = torch.empty_like(both)
        _swiglu_backward[_row_grid(dout)](both, dout.contiguous(), dboth, dout.shape[-1], *ctx.constants, ELEMENTS)
        return dboth, None, None


class Rotate(torch.autograd.Function):
    """RoPE of [tokens, heads, size], from cosines and sines of [tokens, 1, size / 2]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.tables = cos, sin
        return _rotated(x, cos, sin, direction=1.0)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.tables
        return _rotated(dout, cos, sin, direction=-1.0), None, None


def merge_attention(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor, rows: Tensor) -> None:
    """Merges a second result into these `rows` of the first, in place. Outputs are [tokens, heads, size]."""
    _, heads, size = out.shape
    size_pad, block = _head_block(heads, size)
    grid = len(rows), triton.cdiv(heads, block)
    strides = *lse.stride(), *other_lse.stride()
    _merge_attention[grid](out, lse, other_out, other_lse, rows, *strides, heads, size, size_pad, block, num_warps=2)


def add_rows(total: Tensor, more: Tensor, rows: Tensor) -> None:
    """`total[rows] += more`, where no row comes twice."""
    more = more.flatten(1)
    _add_rows[_row_grid(more)](total, more, rows, more.shape[1], ELEMENTS)


def _row_grid(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[-1], triton.cdiv(x.shape[-1], ELEMENTS)


def _head_block(heads: int, size: int) -> tuple[int, int]:
    """The padded size of a head, and how many heads one program takes."""
    size_pad = triton.next_power_of_2(size)
    return size_pad, min(triton.next_power_of_2(heads), max(1, 2 * ELEMENTS // size_pad))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    tokens, heads, size = x.shape
    x = x if x.stride(2) == 1 else x.contiguous()
    out = x.new_empty(x.shape)
    size_pad, block = _head_block(heads, size)
    grid = tokens, triton.cdiv(heads, block)
    _rotate[grid](x, out, cos, sin, direction, *x.stride()[:2], heads, size // 2, size_pad // 2, block, num_warps=2)
    return out


@triton.jit
def _load_halves(both, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gate = tl.load(both + 2 * row * width + columns, inside, 0.0).to(tl.float32)
    linear = tl.load(both + (2 * row + 1) * width + columns, inside, 0.0).to(tl.float32)
    return row, columns, inside, gate, linear


@triton.jit
def _clamped(gate, linear, CLAMP: tl.constexpr):
    """A NaN stays one."""
    if CLAMP > 0:
        gate = tl.where(gate > CLAMP, CLAMP, gate)
        linear = tl.where(linear > CLAMP, CLAMP, tl.where(linear < -CLAMP, -CLAMP, linear)) + 1
    return gate, linear


@triton.jit
def _swiglu(both, out, width, CLAMP: tl.constexpr, SCALE: tl.constexpr, BLOCK: tl.constexpr):
    row, columns, inside, gate, linear = _load_halves(both, width, BLOCK)
    gate, linear = _clamped(gate, linear, CLAMP)
    tl.store(out + row * width + columns, gate * tl.sigmoid(SCALE * gate) * linear, inside)


@triton.jit
def _swiglu_backward(both, dout, dboth, width, CLAMP: tl.constexpr, SCALE: tl.constexpr, BLOCK: tl.constexpr):
    row, columns, inside, raw_gate, raw_linear = _load_halves(both, width, BLOCK)
    gate, linear = _clamped(raw_gate, raw_linear, CLAMP)
    gradient = tl.load(dout + row * width + columns, inside, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(SCALE * gate)
    dgate = gradient * linear * sigmoid * (1 + SCALE * gate * (1 - sigmoid))
    dlinear = gradient * gate * sigmoid
    if CLAMP > 0:
        dgate = tl.where(raw_gate > CLAMP, 0.0, dgate)
        dlinear = tl.where(tl.abs(raw_linear) > CLAMP, 0.0, dlinear)
    tl.store(dboth + 2 * row * width + columns, dgate, inside)
    tl.store(dboth + (2 * row + 1) * width + columns, dlinear, inside)


@triton.jit
def _rotate(
    x, out, cos, sin, direction, token_stride, head_stride, heads,
    HALF: tl.constexpr, HALF_PAD: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    half = tl.arange(0, HALF_PAD)[None]
    inside = (head < heads) & (half < HALF)
    c = tl.load(cos + token * HALF + half, half < HALF)
    s = tl.load(sin + token * HALF + half, half < HALF) * direction
    source = x + token * token_stride + head * head_stride + half
    first, second = tl.load(source, inside).to(tl.float32), tl.load(source + HALF, inside).to(tl.float32)
    target = out + (token * heads + head) * 2 * HALF + half
    tl.store(target, first * c - second * s, inside)
    tl.store(target + HALF, second * c + first * s, inside)


@triton.jit(do_not_specialize=["lse_head", "other_lse_head"])
def _merge_attention(
    out, lse, other_out, other_lse, rows, lse_token, lse_head, other_lse_token, other_lse_head, heads,
    SIZE: tl.constexpr, SIZE_PAD: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    other, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    row, d = tl.load(rows + other), tl.arange(0, SIZE_PAD)[None]
    lse_at = lse + row * lse_token + head * lse_head
    first = tl.load(lse_at, head < heads, 0.0)
    second = tl.load(other_lse + other * other_lse_token + head * other_lse_head, head < heads, 0.0)
    top = tl.maximum(first, second)
    merged = top + tl.log(tl.exp(first - top) + tl.exp(second - top))
    inside = (head < heads)[:, None] & (d < SIZE)
    out_at = out + (row * heads + head[:, None]) * SIZE + d
    own = tl.load(out_at, inside).to(tl.float32)
    theirs = tl.load(other_out + (other * heads + head[:, None]) * SIZE + d, inside).to(tl.float32)
    tl.store(out_at, own + (theirs - own) * tl.exp(second - merged)[:, None], inside)
    tl.debug_barrier()  # several threads have read each log-sum-exp that one now overwrites
    tl.store(lse_at, merged, head < heads)


@triton.jit
def _add_rows(total, more, rows, width, BLOCK: tl.constexpr):
    source, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    target, inside = total + tl.load(rows + source) * width + columns, columns < width
    added = tl.load(more + source * width + columns, inside).to(tl.float32)
    tl.store(target, tl.load(target, inside).to(tl.float32) + added, inside)
