"""Triton kernels for the steps between a layer's matrix multiplies. Each reads and writes its tensors once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

ELEMENTS = 1024
"""How many elements one program takes."""


class SwiGLU(torch.autograd.Function):
    """SwiGLU of the gate and up projections side by side, with gpt-oss's clamp if one is given.

    It keeps only its input for the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, clamp: float | None, gate_scale: float) -> Tensor:
        gate_up = gate_up.contiguous()
        ctx.save_for_backward(gate_up)
        ctx.clamp = clamp or 0.0
        ctx.gate_scale = gate_scale
        out = gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)
        _swiglu[_token_grid(out)](gate_up, out, out.shape[-1], ctx.clamp, ctx.gate_scale, ELEMENTS)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None]:
        [gate_up] = ctx.saved_tensors
        dgate_up = torch.empty_like(gate_up)
        grid = _token_grid(dout)
        _swiglu_backward[grid](
            gate_up, dout.contiguous(), dgate_up, dout.shape[-1], ctx.clamp, ctx.gate_scale, ELEMENTS
        )
        return dgate_up, None, None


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


def merge_attention(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor, indices: Tensor) -> None:
    """Merges a second result into these `indices` of the first, in place. Outputs are [tokens, heads, size]."""
    _, heads, size = out.shape
    size_pad, block = _head_block(heads, size)
    grid = len(indices), triton.cdiv(heads, block)
    _merge_attention[grid](
        out, lse, other_out, other_lse, indices,
        lse.stride(0), lse.stride(1), other_lse.stride(0), other_lse.stride(1), heads,
        SIZE=size, SIZE_PAD=size_pad, HEADS=block, num_warps=2,
    )  # fmt: skip


def index_add(total: Tensor, addend: Tensor, indices: Tensor) -> None:
    """Does `total[indices] += addend`, where no index comes twice."""
    addend = addend.flatten(1)
    _index_add[_token_grid(addend)](total, addend, indices, addend.shape[1], ELEMENTS)


def _token_grid(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[-1], triton.cdiv(x.shape[-1], ELEMENTS)


def _head_block(heads: int, size: int) -> tuple[int, int]:
    """Returns the padded size of a head, and how many heads one program takes."""
    size_pad = triton.next_power_of_2(size)
    return size_pad, min(triton.next_power_of_2(heads), max(1, 2 * ELEMENTS // size_pad))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    tokens, heads, size = x.shape
    x = x if x.stride(2) == 1 else x.contiguous()
    out = x.new_empty(x.shape)
    size_pad, block = _head_block(heads, size)
    grid = tokens, triton.cdiv(heads, block)
    _rotate[grid](
        x, out, cos, sin, direction, x.stride(0), x.stride(1), heads,
        HALF=size // 2, HALF_PAD=size_pad // 2, HEADS=block, num_warps=2,
    )  # fmt: skip
    return out


@triton.jit
def _load_halves(gate_up, width, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gate = tl.load(gate_up + 2 * token * width + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * token + 1) * width + columns, inside, 0.0).to(tl.float32)
    return token, columns, inside, gate, up


@triton.jit
def _clamped(gate, up, CLAMP: tl.constexpr):
    """Applies gpt-oss's clamp, if any. A NaN stays a NaN."""
    if CLAMP > 0:
        gate = tl.where(gate > CLAMP, CLAMP, gate)
        up = tl.where(up > CLAMP, CLAMP, tl.where(up < -CLAMP, -CLAMP, up)) + 1
    return gate, up


@triton.jit
def _swiglu(gate_up, out, width, CLAMP: tl.constexpr, SCALE: tl.constexpr, BLOCK: tl.constexpr):
    token, columns, inside, gate, up = _load_halves(gate_up, width, BLOCK)
    gate, up = _clamped(gate, up, CLAMP)
    tl.store(out + token * width + columns, gate * tl.sigmoid(SCALE * gate) * up, inside)


@triton.jit
def _swiglu_backward(gate_up, dout, dgate_up, width, CLAMP: tl.constexpr, SCALE: tl.constexpr, BLOCK: tl.constexpr):
    token, columns, inside, raw_gate, raw_up = _load_halves(gate_up, width, BLOCK)
    gate, up = _clamped(raw_gate, raw_up, CLAMP)
    gradient = tl.load(dout + token * width + columns, inside, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(SCALE * gate)
    dgate = gradient * up * sigmoid * (1 + SCALE * gate * (1 - sigmoid))
    dup = gradient * gate * sigmoid
    if CLAMP > 0:
        dgate = tl.where(raw_gate > CLAMP, 0.0, dgate)
        dup = tl.where(tl.abs(raw_up) > CLAMP, 0.0, dup)
    tl.store(dgate_up + 2 * token * width + columns, dgate, inside)
    tl.store(dgate_up + (2 * token + 1) * width + columns, dup, inside)


@triton.jit
def _rotate(
    x, out, cos, sin, direction, token_stride, head_stride, heads,
    HALF: tl.constexpr, HALF_PAD: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    half = tl.arange(0, HALF_PAD)[None]
    inside = (head < heads) & (half < HALF)
    token_cos = tl.load(cos + token * HALF + half, half < HALF)
    token_sin = tl.load(sin + token * HALF + half, half < HALF) * direction
    source = x + token * token_stride + head * head_stride + half
    first = tl.load(source, inside).to(tl.float32)
    second = tl.load(source + HALF, inside).to(tl.float32)
    target = out + (token * heads + head) * 2 * HALF + half
    tl.store(target, first * token_cos - second * token_sin, inside)
    tl.store(target + HALF, second * token_cos + first * token_sin, inside)


@triton.jit(do_not_specialize=["lse_head_stride", "other_lse_head_stride"])
def _merge_attention(
    out, lse, other_out, other_lse, indices,
    lse_token_stride, lse_head_stride, other_lse_token_stride, other_lse_head_stride, heads,
    SIZE: tl.constexpr, SIZE_PAD: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    other_token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    token = tl.load(indices + other_token)
    d = tl.arange(0, SIZE_PAD)[None]
    lse_pointer = lse + token * lse_token_stride + head * lse_head_stride
    first = tl.load(lse_pointer, head < heads, 0.0)
    second = tl.load(other_lse + other_token * other_lse_token_stride + head * other_lse_head_stride, head < heads, 0.0)
    larger = tl.maximum(first, second)
    merged = larger + tl.log(tl.exp(first - larger) + tl.exp(second - larger))
    inside = (head < heads)[:, None] & (d < SIZE)
    out_pointer = out + (token * heads + head[:, None]) * SIZE + d
    first_out = tl.load(out_pointer, inside).to(tl.float32)
    second_out = tl.load(other_out + (other_token * heads + head[:, None]) * SIZE + d, inside).to(tl.float32)
    tl.store(out_pointer, first_out + (second_out - first_out) * tl.exp(second - merged)[:, None], inside)
    tl.debug_barrier()  # several threads have read each log-sum-exp that one now overwrites
    tl.store(lse_pointer, merged, head < heads)


@triton.jit
def _index_add(total, addend, indices, width, BLOCK: tl.constexpr):
    source = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    target = total + tl.load(indices + source) * width + columns
    inside = columns < width
    added = tl.load(addend + source * width + columns, inside).to(tl.float32)
    tl.store(target, tl.load(target, inside).to(tl.float32) + added, inside)
