"""`token_sampling.sample_tokens` as one Triton kernel, with the same noise."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl_lite.planning.layout import VOCAB_BLOCK
from nemo_rl_lite.worker.ops.logits import Logits
from nemo_rl_lite.worker.ops.logits_kernels import load_kept


def sample_tokens(
    logits: Logits, block_lse: Tensor, seeds: Tensor, positions: Tensor, increment: int, mix_1: int, mix_2: int
) -> tuple[Tensor, Tensor]:
    """Returns the tokens and their log-probs. `block_lse` holds the log-sum-exps of the vocabulary's blocks."""
    batch_size, width = logits.values.shape
    tokens = block_lse.new_empty(batch_size, dtype=torch.int64)
    logprobs = block_lse.new_empty(batch_size)
    _sample_tokens[batch_size,](
        logits.values, logits.min_logit, width, min(logits.limit, width), logits.temperature,
        block_lse, seeds, positions, tokens, logprobs, increment, mix_1, mix_2,
        BLOCK=VOCAB_BLOCK, BLOCKS_PAD=triton.next_power_of_2(block_lse.shape[1]), num_warps=8,
    )  # fmt: skip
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
def _sample_tokens(
    logits, min_logit, width, limit, temperature,
    block_lse, seeds, positions, tokens, logprobs, increment, mix_1, mix_2,
    BLOCK: tl.constexpr, BLOCKS_PAD: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0).to(tl.int64)
    block_count = width // BLOCK
    seed = tl.load(seeds + sequence)
    counter = tl.load(positions + sequence).to(tl.int64) << 20
    index = tl.arange(0, BLOCKS_PAD)
    in_block = tl.arange(0, BLOCK)
    log_masses = tl.load(block_lse + sequence * block_count + index, index < block_count, float("-inf"))
    block = tl.argmax(log_masses + _gumbel(seed, counter + BLOCK + index, increment, mix_1, mix_2), 0)
    block = tl.minimum(block, block_count - 1)  # with a NaN among them, any index may win
    scaled = load_kept(logits, min_logit, sequence, block * BLOCK + in_block, width, limit) / temperature
    winner = tl.argmax(scaled + _gumbel(seed, counter + in_block, increment, mix_1, mix_2), 0)
    max_log_mass = tl.max(log_masses)
    total = max_log_mass + tl.log(tl.sum(tl.exp(log_masses - max_log_mass)))
    tl.store(tokens + sequence, block * BLOCK + winner)
    tl.store(logprobs + sequence, tl.sum(tl.where(in_block == winner, scaled, 0.0)) - total)
