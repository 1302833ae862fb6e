"""Triton versions of the passes over the logits in `vocabulary.py`. Each reads them once, in their own dtype."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl_lite.planning.layout import VOCAB_BLOCK

BLOCKS = 32
"""Vocabulary blocks for one program."""


def block_logsumexp(logits: Tensor, limit: int, temperature: float, min_logit: Tensor | None) -> Tensor:
    rows, width = logits.shape
    result = logits.new_empty(rows, width // VOCAB_BLOCK, dtype=torch.float32)
    grid = rows, triton.cdiv(width, BLOCKS * VOCAB_BLOCK)
    _block_logsumexp[grid](logits, min_logit, result, width, min(limit, width), temperature, BLOCKS, VOCAB_BLOCK)
    return result


def into_gradient(
    logits: Tensor,
    limit: int,
    temperature: float,
    min_logit: Tensor | None,
    lse: Tensor,
    targets: Tensor,
    grad_logprobs: Tensor,
) -> Tensor:
    (rows, width), step = logits.shape, BLOCKS * VOCAB_BLOCK
    grid = rows, triton.cdiv(width, step)
    _into_gradient[grid](
        logits, min_logit, lse, targets, grad_logprobs.contiguous(), width, min(limit, width), temperature, step
    )
    return logits


def find_min_logit(logits: Tensor, limit: int, temperature: float, top_k: int, top_p: float) -> Tensor:
    rows, width = logits.shape
    top, min_logit, bits = logits[:, :limit].amax(1).float(), None, 8 * logits.element_size()
    for by_mass, need, wanted in ((False, float(top_k), top_k < limit or top_p == 1), (True, top_p, top_p < 1)):
        if wanted:
            result = torch.empty_like(top)
            _find_floor[rows,](
                logits, min_logit, top, result, width, limit, temperature, need, by_mass, bits, num_warps=8
            )
            min_logit = result
    assert min_logit is not None
    return min_logit


@triton.jit
def load_kept(logits, min_logit, row, columns, width, limit):
    x = tl.load(logits + row * width + columns, columns < width, 0.0).to(tl.float32)
    kept = columns < limit
    if min_logit is not None:
        kept &= x >= tl.load(min_logit + row)
    return tl.where(kept, x, float("-inf"))


@triton.jit
def _block_logsumexp(logits, min_logit, result, width, limit, temperature, BLOCKS: tl.constexpr, BLOCK: tl.constexpr):
    row, blocks = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    x = (
        load_kept(logits, min_logit, row, blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None], width, limit)
        / temperature
    )
    top = tl.maximum(tl.max(x, 1), -1e30)
    total = tl.sum(tl.exp(x - top[:, None]), 1)
    lse = tl.where(total > 0, top + tl.log(tl.maximum(total, 1e-30)), float("-inf"))
    tl.store(result + row * (width // BLOCK) + blocks, tl.where(total == total, lse, total), blocks * BLOCK < width)


@triton.jit
def _into_gradient(logits, min_logit, lse, targets, grad_logprobs, width, limit, temperature, STEP: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    probability = tl.exp(load_kept(logits, min_logit, row, columns, width, limit) / temperature - tl.load(lse + row))
    gradient = (tl.where(columns == tl.load(targets + row), 1.0, 0.0) - probability) * tl.load(grad_logprobs + row)
    tl.store(logits + row * width + columns, gradient / temperature, columns < width)


@triton.jit
def _from_ordered(key, BITS: tl.constexpr):
    """The float whose place among all floats of its width is `key`."""
    signed = ((key << (32 - BITS)) - 2**31).to(tl.int32)
    flipped = signed ^ (0x7FFFFFFF >> (32 - BITS) << (32 - BITS))
    value = tl.where(signed < 0, flipped, signed).to(tl.float32, bitcast=True)
    return tl.where(value == value, value, tl.where(signed < 0, float("-inf"), float("inf")))


@triton.jit
def _find_floor(
    logits, min_logit, top, result, width, limit, temperature, need, BY_MASS: tl.constexpr, BITS: tl.constexpr
):
    """The largest value such that the logits from it upwards number `need`, or hold that share of the probability.

    It finds the value's bits four at a time, so nothing is sorted.
    """
    row, digits = tl.program_id(0).to(tl.int64), tl.arange(0, 16).to(tl.int64)
    key, peak = tl.zeros([], tl.int64), tl.load(top + row)
    goal = tl.zeros([], tl.float32) + need
    for shift in tl.static_range(BITS - 4, -1, -4):
        pivots = _from_ordered(key + (digits << shift), BITS)
        above = tl.zeros([16, 1024], tl.float32)
        for start in range(0, width, 1024):
            x = load_kept(logits, min_logit, row, start + tl.arange(0, 1024), width, limit)
            weight = tl.exp((x - peak) / temperature) if BY_MASS else tl.where(x > float("-inf"), 1.0, 0.0)
            above += tl.where(x[None] >= pivots[:, None], weight[None], 0.0)
        totals = tl.sum(above, 1)
        if BY_MASS and shift == BITS - 4:
            goal = need * tl.max(totals)  # the first pivot is below every logit
        key += tl.max(tl.where(totals >= goal, digits, 0)) << shift
    tl.store(result + row, _from_ordered(key, BITS))
