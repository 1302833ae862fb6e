"""Samples each sequence's next token, by the Gumbel-max trick: first a block of the vocabulary, then a token in it.

The noise is a hash of the sequence's seed, its position and the candidate. So a sample depends on no layout, batch or
device, and TP ranks agree without talking.
"""

import torch
from torch import Tensor

from nemo_rl_lite.planning.layout import VOCAB_BLOCK
from nemo_rl_lite.protocol.types import SamplingParams
from nemo_rl_lite.worker.ops.device import uses_triton
from nemo_rl_lite.worker.ops.logits import Logits, find_min_logit

# SplitMix64's constants, as signed integers.
INCREMENT = 0x9E3779B97F4A7C15 - 2**64
MIX_1 = 0xBF58476D1CE4E5B9 - 2**64
MIX_2 = 0x94D049BB133111EB - 2**64


def sample_tokens(
    values: Tensor, sampling: SamplingParams, seeds: Tensor, positions: Tensor, fused: bool = True
) -> tuple[Tensor, Tensor]:
    """Returns each sequence's token and its log-prob, from logits of [sequences, whole vocabulary]."""
    min_logit = find_min_logit(values, sampling, fused)
    logits = Logits(values, sampling.vocab_size, sampling.temperature, min_logit, fused)
    block_lse = logits.block_logsumexp()
    if sampling.top_k == 1:  # `min_logit` keeps tied logits together, and noise would choose among them
        best = values[:, : sampling.vocab_size].argmax(1, keepdim=True)
        return best[:, 0], logits.scaled(best)[:, 0] - block_lse.logsumexp(1)
    if fused and uses_triton(values):
        from nemo_rl_lite.worker.generation import token_sampling_kernels

        return token_sampling_kernels.sample_tokens(logits, block_lse, seeds, positions, INCREMENT, MIX_1, MIX_2)
    # The first counters are for the tokens within a block, and the rest are for the blocks.
    candidates = torch.arange(VOCAB_BLOCK + block_lse.shape[1], device=values.device)
    counters = (positions[:, None].long() << 20) + candidates
    noise = _gumbel(seeds[:, None] + counters * INCREMENT)
    block = (block_lse + noise[:, VOCAB_BLOCK:]).argmax(1, keepdim=True)
    block_tokens = block * VOCAB_BLOCK + candidates[:VOCAB_BLOCK]
    block_logits = logits.scaled(block_tokens)
    winner = (block_logits + noise[:, :VOCAB_BLOCK]).argmax(1, keepdim=True)
    return block_tokens.gather(1, winner)[:, 0], block_logits.gather(1, winner)[:, 0] - block_lse.logsumexp(1)


def _gumbel(state: Tensor) -> Tensor:
    state = (state ^ _shift_right(state, 30)) * MIX_1
    state = (state ^ _shift_right(state, 27)) * MIX_2
    # In float32 the noise would end near 17, and rarer tokens could never win.
    uniform = (_shift_right(state, 12).double() + 0.5) * 2.0**-52
    return uniform.log_().neg_().log_().neg_().float()


def _shift_right(x: Tensor, bits: int) -> Tensor:
    """Shifts as if `x` were unsigned."""
    return (x >> bits) & (2 ** (64 - bits) - 1)
