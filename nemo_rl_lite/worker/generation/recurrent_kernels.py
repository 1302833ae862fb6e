"""Triton kernels for one recurrent layer in a decode step, which update each live sequence's state in its slot.

flash-linear-attention's own step takes the states as one tensor at a fixed address, and moves those that have ended.
"""

import triton
import triton.language as tl
from torch import Tensor

from nemo_rl_lite.models.architecture import Recurrent
from nemo_rl_lite.worker.generation import decode_state
from nemo_rl_lite.worker.ops import scan
from nemo_rl_lite.worker.ops.attention_context import RecurrentInputs

LIVE = tl.constexpr(decode_state.LIVE)
STATE_SLOT = tl.constexpr(decode_state.STATE_SLOT)
L2_EPSILON = tl.constexpr(scan.L2_EPSILON)
CHANNEL_BLOCK = 512
VALUE_BLOCK = 32


def step(
    inputs: RecurrentInputs, shape: Recurrent, anchor: Tensor, cache_offset: Tensor, slots: int, state: Tensor
) -> Tensor:
    """Returns [sequences, heads, value size]. `anchor` and `cache_offset` lead to the `StateCache`."""
    batch_size = len(inputs.qkv)
    cache = {
        "anchor": anchor,
        "cache_offset": cache_offset,
        "first_slot": inputs.index * slots,
        "state": state,
        "STATE_SIZE": shape.state_size,
    }
    qkv = inputs.qkv.new_empty(inputs.qkv.shape)
    _convolve[batch_size, triton.cdiv(shape.conv_channels, CHANNEL_BLOCK)](
        inputs.qkv, inputs.qkv.stride(0), inputs.conv_weight, inputs.conv_bias, qkv, **cache,
        START=shape.key_size * shape.values, CHANNELS=shape.conv_channels, WIDTH=shape.conv_width, BLOCK=CHANNEL_BLOCK,
    )  # fmt: skip
    out = qkv.new_empty(batch_size, shape.heads, shape.value_size)
    _update[batch_size, shape.heads, triton.cdiv(shape.value_size, VALUE_BLOCK)](
        qkv, inputs.log_decay.contiguous(), inputs.beta.contiguous(), inputs.skip, out, **cache,
        DELTA=shape.kind == "delta", HEADS=shape.heads, KEY_HEADS=shape.key_heads,
        KEY=shape.key_size, KEY_PAD=triton.next_power_of_2(shape.key_size), VALUE=shape.value_size, BLOCK=VALUE_BLOCK,
    )  # fmt: skip
    return out


@triton.jit
def _is_live(state):
    return tl.load(state + LIVE * tl.num_programs(0) + tl.program_id(0)) != 0


@triton.jit
def _slot(anchor, cache_offset, first_slot, state, STATE_SIZE: tl.constexpr):
    slot = first_slot + tl.load(state + STATE_SLOT * tl.num_programs(0) + tl.program_id(0))
    return anchor + tl.multiple_of(tl.load(cache_offset), 16) + slot * STATE_SIZE


@triton.jit(do_not_specialize=["first_slot"])
def _convolve(
    new, new_stride, weight, bias, out, anchor, cache_offset, first_slot, state,
    STATE_SIZE: tl.constexpr, START: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Convolves the kept inputs and the new one, and moves each a row up."""
    if _is_live(state):
        seq = tl.program_id(0).to(tl.int64)
        channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        inside = channel < CHANNELS
        history = _slot(anchor, cache_offset, first_slot, state, STATE_SIZE) + START + channel
        total = tl.zeros([BLOCK], tl.float32)
        if bias is not None:
            total += tl.load(bias + channel, inside, 0.0).to(tl.float32)
        for tap in tl.static_range(WIDTH):
            if tap < WIDTH - 1:
                row = tl.load(history + tap * CHANNELS, inside, 0.0)
            else:
                row = tl.load(new + seq * new_stride + channel, inside, 0.0).to(tl.float32)
            total += row * tl.load(weight + channel * WIDTH + tap, inside, 0.0).to(tl.float32)
            if tap > 0:
                tl.debug_barrier()  # another thread may have read the row that this one overwrites
                tl.store(history + (tap - 1) * CHANNELS, row, inside)
        tl.store(out + seq * CHANNELS + channel, total * tl.sigmoid(total), inside)


@triton.jit(do_not_specialize=["first_slot"])
def _update(
    qkv, log_decay, beta, skip, out, anchor, cache_offset, first_slot, state,
    STATE_SIZE: tl.constexpr, DELTA: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr, KEY_PAD: tl.constexpr, VALUE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Takes some columns of one head's state."""
    seq = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    column = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    read = tl.zeros([BLOCK], tl.float32)
    if _is_live(state):
        row = tl.arange(0, KEY_PAD)
        token = qkv + seq * (2 * KEY_HEADS * KEY + HEADS * VALUE)
        key_head = head // (HEADS // KEY_HEADS)
        query = tl.load(token + key_head * KEY + row, row < KEY, 0.0).to(tl.float32)
        key = tl.load(token + (KEY_HEADS + key_head) * KEY + row, row < KEY, 0.0).to(tl.float32)
        value = tl.load(token + 2 * KEY_HEADS * KEY + head * VALUE + column, column < VALUE, 0.0).to(tl.float32)
        inside = (row < KEY)[:, None] & (column < VALUE)[None]
        kept = _slot(anchor, cache_offset, first_slot, state, STATE_SIZE)
        kept += (head * KEY + row[:, None]) * VALUE + column[None]
        matrix = tl.load(kept, inside, 0.0) * tl.exp(tl.load(log_decay + seq * HEADS + head))
        written = value
        if DELTA:
            query *= tl.rsqrt((tl.sum(query * query) + L2_EPSILON) * KEY)
            key *= tl.rsqrt(tl.sum(key * key) + L2_EPSILON)
            written = value - tl.sum(matrix * key[:, None], 0)
        matrix += key[:, None] * (written * tl.load(beta + seq * HEADS + head))[None]
        tl.store(kept, matrix, inside)
        read = tl.sum(matrix * query[:, None], 0)
        if skip is not None:
            read += tl.load(skip + head) * value
    tl.store(out + (seq * HEADS + head) * VALUE + column, read, column < VALUE)
