"""`choice.choose` as one Triton kernel, with the same noise."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl_lite.planning.layout import VOCAB_BLOCK
from nemo_rl_lite.worker.ops.logits import Logits
from nemo_rl_lite.worker.ops.logits_kernels import load_kept


def choose(
    logits: Logits, blocks: Tensor, seeds: Tensor, positions: Tensor, constants: tuple[int, int, int]
) -> tuple[Tensor, Tensor]:
    """`blocks` are the log-sum-exps of the vocabulary's blocks, and `constants` those of the hash."""
    rows, width = logits.values.shape
    tokens, logprobs = blocks.new_empty(rows, dtype=torch.int64), blocks.new_empty(rows)
    distribution = logits.values, logits.min_logit, width, min(logits.limit, width), logits.temperature
    sizes = VOCAB_BLOCK, triton.next_power_of_2(blocks.shape[1])
    _choose[rows,](*distribution, blocks, seeds, positions, tokens, logprobs, *constants, *sizes, num_warps=8)
    return tokens, logprobs


@triton.jit
def _shift_right(x, BITS: tl.constexpr):
    return (x >> BITS) & (2 ** (64 - BITS) - 1)


@triton.jit
def _gumbel(seed, counters, increment, mix_1, mix_2):
    state = seed + counters * increment
    state = (state ^ _shift_right(state, 30)) * mix_1
    state = (state ^ _shift_right(state, 27)) * mix_2
    uniform = (_shift_right(state, 12).to(tl.float64) + 0.5) * 2.0**-52
    return (-tl.log(-tl.log(uniform))).to(tl.float32)


@triton.jit
def _choose(
    logits, min_logit, width, limit, temperature, blocks, seeds, positions, tokens, logprobs, increment, mix_1, mix_2,
    BLOCK: tl.constexpr, BLOCKS_PAD: tl.constexpr,
):  # fmt: skip
    row, count = tl.program_id(0).to(tl.int64), width // BLOCK
    seed, counter = tl.load(seeds + row), tl.load(positions + row).to(tl.int64) << 20
    index, within = tl.arange(0, BLOCKS_PAD), tl.arange(0, BLOCK)
    masses = tl.load(blocks + row * count + index, index < count, float("-inf"))
    block = tl.argmax(masses + _gumbel(seed, counter + BLOCK + index, increment, mix_1, mix_2), 0)
    block = tl.minimum(block, count - 1)  # with a NaN among them, any index may win
    scaled = load_kept(logits, min_logit, row, block * BLOCK + within, width, limit) / temperature
    winner = tl.argmax(scaled + _gumbel(seed, counter + within, increment, mix_1, mix_2), 0)
    top = tl.max(masses)
    total = top + tl.log(tl.sum(tl.exp(masses - top)))
    tl.store(tokens + row, block * BLOCK + winner)
    tl.store(logprobs + row, tl.sum(tl.where(within == winner, scaled, 0.0)) - total)
