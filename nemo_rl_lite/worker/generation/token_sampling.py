"""Chooses each row's next token, by the Gumbel-max trick: first a block of the vocabulary, then a token in it.

The noise is a hash of the row's seed, its position and the candidate. So a sample depends on no layout, batch or
device, and TP ranks agree without talking.
"""

import torch
from torch import Tensor

from nemo_rl_lite.planning.layout import VOCAB_BLOCK
from nemo_rl_lite.protocol.types import SamplingParams
from nemo_rl_lite.worker.ops.device import uses_triton
from nemo_rl_lite.worker.ops.logits import Logits, find_min_logit

# SplitMix64's constants, as signed integers.
INCREMENT, MIX_1, MIX_2 = (x - 2**64 for x in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def choose(
    values: Tensor, distribution: SamplingParams, seeds: Tensor, positions: Tensor, fused: bool = True
) -> tuple[Tensor, Tensor]:
    """From the whole vocabulary's logits, the tokens and their log-probs."""
    min_logit = find_min_logit(values, distribution, fused)
    logits = Logits(values, distribution.vocab_size, distribution.temperature, min_logit, fused)
    blocks = logits.block_logsumexp()
    if distribution.top_k == 1:  # the floor keeps tied logits together, and noise would choose among them
        best = values[:, : distribution.vocab_size].argmax(1, keepdim=True)
        return best[:, 0], logits.scaled(best)[:, 0] - blocks.logsumexp(1)
    if fused and uses_triton(values):
        from nemo_rl_lite.worker.generation import token_sampling_kernels

        return token_sampling_kernels.choose(logits, blocks, seeds, positions, (INCREMENT, MIX_1, MIX_2))
    candidates = torch.arange(VOCAB_BLOCK + blocks.shape[1], device=values.device)
    noise = _gumbel(seeds[:, None] + ((positions[:, None].long() << 20) + candidates) * INCREMENT)
    columns = (blocks + noise[:, VOCAB_BLOCK:]).argmax(1, keepdim=True) * VOCAB_BLOCK + candidates[:VOCAB_BLOCK]
    within = logits.scaled(columns)
    winner = (within + noise[:, :VOCAB_BLOCK]).argmax(1, keepdim=True)
    return columns.gather(1, winner)[:, 0], within.gather(1, winner)[:, 0] - blocks.logsumexp(1)


def _gumbel(state: Tensor) -> Tensor:
    state = (state ^ _shift_right(state, 30)) * MIX_1
    state = (state ^ _shift_right(state, 27)) * MIX_2
    # In float32 the noise would end near 17, and rarer tokens could never win.
    uniform = (_shift_right(state, 12).double() + 0.5) * 2.0**-52
    return uniform.log_().neg_().log_().neg_().float()


def _shift_right(x: Tensor, bits: int) -> Tensor:
    """As if unsigned."""
    return (x >> bits) & (2 ** (64 - bits) - 1)
