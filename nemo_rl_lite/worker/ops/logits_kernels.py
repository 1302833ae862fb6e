"""Triton versions of the passes over the logits in `logits.py`. Each reads them once, in their own dtype."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl_lite.planning.layout import VOCAB_BLOCK

BLOCKS = 32
"""How many blocks of the vocabulary one program takes."""


def block_logsumexp(logits: Tensor, limit: int, temperature: float, min_logit: Tensor | None) -> Tensor:
    tokens, width = logits.shape
    result = logits.new_empty(tokens, width // VOCAB_BLOCK, dtype=torch.float32)
    grid = tokens, triton.cdiv(width, BLOCKS * VOCAB_BLOCK)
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
    tokens, width = logits.shape
    step = BLOCKS * VOCAB_BLOCK
    grid = tokens, triton.cdiv(width, step)
    _into_gradient[grid](
        logits, min_logit, lse, targets, grad_logprobs.contiguous(), width, min(limit, width), temperature, step
    )
    return logits


def find_min_logit(logits: Tensor, limit: int, temperature: float, top_k: int, top_p: float) -> Tensor:
    tokens, width = logits.shape
    max_logit = logits[:, :limit].amax(1).float()

    def search(min_logit: Tensor | None, need: float, by_mass: bool) -> Tensor:
        result = torch.empty_like(max_logit)
        _find_min_logit[tokens,](
            logits, min_logit, max_logit, result, width, limit, temperature, need,
            BY_MASS=by_mass, BITS=8 * logits.element_size(), num_warps=8,
        )  # fmt: skip
        return result

    if top_p == 1:
        return search(None, float(top_k), by_mass=False)
    min_logit = search(None, float(top_k), by_mass=False) if top_k < limit else None
    return search(min_logit, top_p, by_mass=True)


@triton.jit
def load_kept(logits, min_logit, token, columns, width, limit):
    """Loads a token's logits in float32, with minus infinity where there is no probability."""
    x = tl.load(logits + token * width + columns, columns < width, 0.0).to(tl.float32)
    kept = columns < limit
    if min_logit is not None:
        kept &= x >= tl.load(min_logit + token)
    return tl.where(kept, x, float("-inf"))


@triton.jit
def _block_logsumexp(logits, min_logit, result, width, limit, temperature, BLOCKS: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    columns = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None]
    x = load_kept(logits, min_logit, token, columns, width, limit) / temperature
    max_logit = tl.maximum(tl.max(x, 1), -1e30)
    total = tl.sum(tl.exp(x - max_logit[:, None]), 1)
    lse = tl.where(total > 0, max_logit + tl.log(tl.maximum(total, 1e-30)), float("-inf"))
    target = result + token * (width // BLOCK) + blocks
    tl.store(target, tl.where(total == total, lse, total), blocks * BLOCK < width)  # a NaN stays a NaN


@triton.jit
def _into_gradient(logits, min_logit, lse, targets, grad_logprobs, width, limit, temperature, STEP: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * STEP + tl.arange(0, STEP)
    probability = tl.exp(
        load_kept(logits, min_logit, token, columns, width, limit) / temperature - tl.load(lse + token)
    )
    gradient = (tl.where(columns == tl.load(targets + token), 1.0, 0.0) - probability) * tl.load(grad_logprobs + token)
    tl.store(logits + token * width + columns, gradient / temperature, columns < width)


@triton.jit
def _from_ordered(key, BITS: tl.constexpr):
    """Returns the float whose place among all floats of its width is `key`."""
    signed = ((key << (32 - BITS)) - 2**31).to(tl.int32)
    flipped = signed ^ (0x7FFFFFFF >> (32 - BITS) << (32 - BITS))
    value = tl.where(signed < 0, flipped, signed).to(tl.float32, bitcast=True)
    return tl.where(value == value, value, tl.where(signed < 0, float("-inf"), float("inf")))


@triton.jit
def _find_min_logit(
    logits, min_logit, max_logit, result, width, limit, temperature, need, BY_MASS: tl.constexpr, BITS: tl.constexpr
):
    """Finds the largest value such that the logits from it upwards number `need`, or hold that share of the mass.

    It finds the value's bits four at a time, so nothing is sorted.
    """
    token = tl.program_id(0).to(tl.int64)
    digits = tl.arange(0, 16).to(tl.int64)
    key = tl.zeros([], tl.int64)
    token_max = tl.load(max_logit + token)
    goal = tl.zeros([], tl.float32) + need
    for shift in tl.static_range(BITS - 4, -1, -4):
        pivots = _from_ordered(key + (digits << shift), BITS)
        above = tl.zeros([16, 1024], tl.float32)
        for start in range(0, width, 1024):
            x = load_kept(logits, min_logit, token, start + tl.arange(0, 1024), width, limit)
            weight = tl.exp((x - token_max) / temperature) if BY_MASS else tl.where(x > float("-inf"), 1.0, 0.0)
            above += tl.where(x[None] >= pivots[:, None], weight[None], 0.0)
        totals = tl.sum(above, 1)
        if BY_MASS and shift == BITS - 4:
            goal = need * tl.max(totals)  # the first pivot is below every logit
        key += tl.max(tl.where(totals >= goal, digits, 0)) << shift
    tl.store(result + token, _from_ordered(key, BITS))
