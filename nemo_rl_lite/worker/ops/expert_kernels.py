"""Triton kernels for experts in a decode step. No shape depends on the routing, so nothing waits for the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl_lite.models.architecture import Experts
from nemo_rl_lite.worker.ops.expert_pairs import ExpertMatrices

PRODUCT_LAUNCH = {"OUTPUTS": 64, "INPUT_BYTES": 256, "num_warps": 4, "num_stages": 4}
PAIR_PROGRAMS = 4
"""At most this many programs share the pairs of one expert."""


def choose(logits: Tensor, bias: Tensor | None, correction: Tensor | None, experts: Experts) -> tuple[Tensor, Tensor]:
    """`Router.choose`, from the logits without their bias."""
    chosen = logits.new_empty(len(logits), experts.top_k, dtype=torch.int64)
    weights = logits.new_empty(chosen.shape)
    groups, kept = experts.groups or (1, 1)
    counts = groups, experts.count // groups, experts.top_k
    padded = [triton.next_power_of_2(count) for count in counts]
    tensors = logits, bias, correction, chosen, weights
    _choose[len(logits),](*tensors, experts.scale, experts.normalized, kept, *counts, *padded, num_warps=1)
    return chosen, weights


class TritonPairs:
    """`expert_pairs.Pairs`, for this rank's `count` experts from `first` on, of `total`."""

    def __init__(self, chosen: Tensor, live: Tensor, first: int, count: int, total: int) -> None:
        self.chosen, self.live, self.first, self.count = chosen, live, first, count
        self.rows, self.top_k = chosen.shape
        # A row chooses an expert at most once.
        self.lists = chosen.new_empty(count, self.rows, dtype=torch.int32)
        self.lengths = self.lists.new_empty(count)
        self.choices = self.top_k, triton.next_power_of_2(self.top_k)
        _list_pairs[count,](chosen, live, self.lists, self.lengths, first, self.rows, *self.choices, 256)
        # Room for twice an even load, so that most experts' weights are read once.
        self.block = min(64, max(16, triton.next_power_of_2(2 * self.rows * self.top_k // total)))

    def product(self, inputs: Tensor, matrices: ExpertMatrices, biases: Tensor | None = None) -> Tensor:
        width, depth = matrices.each[0].shape
        out = inputs.new_empty(self.rows * self.top_k, width)
        launch = dict(PRODUCT_LAUNCH)
        launch["INPUTS"] = max(16, min(launch.pop("INPUT_BYTES") // out.element_size(), triton.next_power_of_2(depth)))
        grid = triton.cdiv(width, launch["OUTPUTS"]), min(PAIR_PROGRAMS, triton.cdiv(self.rows, self.block)), self.count
        tensors = inputs.contiguous(), matrices.each[0], matrices.offsets, biases, out, self.lists, self.lengths
        _product[grid](*tensors, self.rows, len(out) // len(inputs), width, depth, self.block, **launch)
        return out

    def combine(self, outputs: Tensor, weights: Tensor) -> Tensor:
        width, block = outputs.shape[1], 512
        result = outputs.new_empty(self.rows, width)
        tensors = outputs, weights, self.chosen, self.live, result
        _combine[self.rows, triton.cdiv(width, block)](*tensors, self.first, self.count, width, *self.choices, block)
        return result


@triton.jit
def _within_best_groups(ranked, group, KEPT: tl.constexpr, GROUPS_PAD: tl.constexpr, SIZE_PAD: tl.constexpr):
    """A group is as good as its two best experts together."""
    is_best = tl.arange(0, SIZE_PAD)[None] == tl.argmax(ranked, 1)[:, None]
    merit = tl.max(ranked, 1) + tl.max(tl.where(is_best, float("-inf"), ranked), 1)
    is_kept = tl.zeros([GROUPS_PAD], tl.int32)
    for _ in tl.static_range(KEPT):
        best = group == tl.argmax(merit, 0)
        is_kept, merit = tl.where(best, 1, is_kept), tl.where(best, float("-inf"), merit)
    return tl.where(is_kept[:, None] > 0, ranked, float("-inf"))


@triton.jit
def _choose(
    logits, bias, correction, chosen, weights, scale, NORMALIZED: tl.constexpr, KEPT: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, TOP_K: tl.constexpr,
    GROUPS_PAD: tl.constexpr, SIZE_PAD: tl.constexpr, TOP_K_PAD: tl.constexpr,
):  # fmt: skip
    row, group, member = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS_PAD), tl.arange(0, SIZE_PAD)[None]
    expert, real = group[:, None] * SIZE + member, (group[:, None] < GROUPS) & (member < SIZE)
    ranked = tl.load(logits + row * GROUPS * SIZE + expert, real, float("-inf"))
    if bias is not None:
        ranked += tl.load(bias + expert, real, 0.0).to(tl.float32)
    if correction is not None:
        scores = tl.sigmoid(ranked)
        ranked = scores + tl.load(correction + expert, real, float("-inf"))
        ranked = _within_best_groups(ranked, group, KEPT, GROUPS_PAD, SIZE_PAD)
    else:
        scores = tl.exp(ranked - tl.max(ranked))
        scores /= tl.sum(scores)
    choice = tl.arange(0, TOP_K_PAD)
    picks, picked_scores = tl.zeros([TOP_K_PAD], tl.int32), tl.zeros([TOP_K_PAD], tl.float32)
    for at in tl.static_range(TOP_K):
        pick = tl.min(tl.where(real & (ranked == tl.max(ranked)), expert, GROUPS * SIZE - 1))  # in range with NaNs too
        is_pick = real & (expert == pick)
        picks = tl.where(choice == at, pick, picks)
        picked_scores = tl.where(choice == at, tl.sum(tl.where(is_pick, scores, 0.0)), picked_scores)
        ranked = tl.where(is_pick, float("-inf"), ranked)
    if NORMALIZED:
        picked_scores /= tl.sum(picked_scores) + 1e-20
    tl.store(chosen + row * TOP_K + choice, picks, choice < TOP_K)
    tl.store(weights + row * TOP_K + choice, picked_scores * scale, choice < TOP_K)


@triton.jit(do_not_specialize=["first", "rows"])
def _list_pairs(
    chosen, live, lists, lengths, first, rows, TOP_K: tl.constexpr, TOP_K_PAD: tl.constexpr, BLOCK: tl.constexpr
):
    expert, choice, length = tl.program_id(0), tl.arange(0, TOP_K_PAD)[None], 0
    for start in range(0, rows, BLOCK):
        row = start + tl.arange(0, BLOCK)
        pairs = row[:, None] * TOP_K + choice
        matches = tl.load(chosen + pairs, (row < rows)[:, None] & (choice < TOP_K), -1) == first + expert
        pair = tl.max(tl.where(matches, pairs, -1), 1)
        found = ((pair >= 0) & (tl.load(live + row, row < rows, 0) > 0)).to(tl.int32)
        tl.store(lists + expert * rows + length + tl.cumsum(found, 0) - 1, pair, found > 0)
        length += tl.sum(found)
    tl.store(lengths + expert, length)


@triton.jit(do_not_specialize=["rows"])
def _product(
    inputs, matrices, offsets, biases, out, lists, lengths, rows,
    PAIRS_OF_INPUT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    PAIRS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """The weights are the left operand, since tensor cores want that one tall and an expert has few pairs."""
    expert, output = tl.program_id(2), tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    length = tl.load(lengths + expert)
    if offsets is None:
        matrix = matrices + expert.to(tl.int64) * WIDTH * DEPTH
    else:
        matrix = matrices + tl.multiple_of(tl.load(offsets + expert), 8)
    for start in range(tl.program_id(1) * PAIRS, length, tl.num_programs(1) * PAIRS):
        place = start + tl.arange(0, PAIRS)
        pair = tl.load(lists + expert * rows + place, place < length, 0).to(tl.int64)
        total = tl.zeros([OUTPUTS, PAIRS], tl.float32)
        for first in range(0, DEPTH, INPUTS):
            d = (first + tl.arange(0, INPUTS))[None]
            weights = tl.load(matrix + output[:, None] * DEPTH + d, (output < WIDTH)[:, None] & (d < DEPTH), 0.0)
            source = inputs + (pair // PAIRS_OF_INPUT)[:, None] * DEPTH + d
            x = tl.load(source, (place < length)[:, None] & (d < DEPTH), 0.0)
            total = tl.dot(weights, tl.trans(x), total, input_precision="ieee")
        if biases is not None:
            total += tl.load(biases + expert * WIDTH + output, output < WIDTH, 0.0).to(tl.float32)[:, None]
        tl.store(out + pair[None] * WIDTH + output[:, None], total, (place < length)[None] & (output < WIDTH)[:, None])


@triton.jit(do_not_specialize=["first"])
def _combine(
    outputs, weights, chosen, live, result, first, count, width,
    TOP_K: tl.constexpr, TOP_K_PAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    choice = tl.arange(0, TOP_K_PAD)
    pair = row * TOP_K + choice
    expert = tl.load(chosen + pair, choice < TOP_K, -1) - first
    computed = (expert >= 0) & (expert < count) & (tl.load(live + row) > 0)
    parts = tl.load(outputs + pair[:, None] * width + columns[None], computed[:, None] & (columns < width)[None], 0.0)
    total = tl.sum(parts.to(tl.float32) * tl.load(weights + pair, computed, 0.0)[:, None], 0)
    tl.store(result + row * width + columns, total, columns < width)
