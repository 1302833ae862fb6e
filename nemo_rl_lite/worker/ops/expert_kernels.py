"""Triton kernels for experts in a decode step. No shape depends on the routing, so nothing waits for the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl_lite.models.architecture import Experts
from nemo_rl_lite.worker.ops.expert_pairs import ExpertMatrices

OUTPUT_BLOCK = 64
INPUT_BLOCK_BYTES = 256
PAIR_PROGRAMS = 4
"""At most this many programs share the pairs of one expert."""


def select_experts(
    logits: Tensor, bias: Tensor | None, correction: Tensor | None, experts: Experts
) -> tuple[Tensor, Tensor]:
    """Returns the chosen experts and their weights as the `Router` does, from the logits without their bias."""
    chosen = logits.new_empty(len(logits), experts.top_k, dtype=torch.int64)
    weights = logits.new_empty(chosen.shape)
    groups, kept_groups = experts.groups or (1, 1)
    group_size = experts.count // groups
    _select_experts[len(logits),](
        logits, bias, correction, chosen, weights, experts.scale,
        NORMALIZED=experts.normalized, KEPT=kept_groups,
        GROUPS=groups, GROUPS_PAD=triton.next_power_of_2(groups),
        SIZE=group_size, SIZE_PAD=triton.next_power_of_2(group_size),
        TOP_K=experts.top_k, TOP_K_PAD=triton.next_power_of_2(experts.top_k),
        num_warps=1,
    )  # fmt: skip
    return chosen, weights


class TritonPairs:
    """`expert_pairs.Pairs` in Triton."""

    def __init__(self, chosen: Tensor, live: Tensor, first_expert: int, local_experts: int, all_experts: int) -> None:
        self.chosen = chosen
        self.live = live
        self.first_expert = first_expert
        self.local_experts = local_experts
        self.tokens, self.top_k = chosen.shape
        self.top_k_pad = triton.next_power_of_2(self.top_k)
        # A token chooses an expert at most once.
        self.pair_lists = chosen.new_empty(local_experts, self.tokens, dtype=torch.int32)
        self.list_lengths = self.pair_lists.new_empty(local_experts)
        _list_pairs[local_experts,](
            chosen, live, self.pair_lists, self.list_lengths, first_expert, self.tokens,
            TOP_K=self.top_k, TOP_K_PAD=self.top_k_pad, BLOCK=256,
        )  # fmt: skip
        # Room for twice an even load, so that most experts' weights are read once.
        self.pair_block = min(64, max(16, triton.next_power_of_2(2 * self.tokens * self.top_k // all_experts)))

    def product(self, inputs: Tensor, matrices: ExpertMatrices, biases: Tensor | None = None) -> Tensor:
        width, depth = matrices.by_expert[0].shape
        out = inputs.new_empty(self.tokens * self.top_k, width)
        input_block = max(16, min(INPUT_BLOCK_BYTES // out.element_size(), triton.next_power_of_2(depth)))
        pair_programs = min(PAIR_PROGRAMS, triton.cdiv(self.tokens, self.pair_block))
        grid = triton.cdiv(width, OUTPUT_BLOCK), pair_programs, self.local_experts
        _product[grid](
            inputs.contiguous(), matrices.by_expert[0], matrices.offsets, biases, out,
            self.pair_lists, self.list_lengths, self.tokens,
            PAIRS_PER_INPUT=len(out) // len(inputs), WIDTH=width, DEPTH=depth,
            PAIRS=self.pair_block, OUTPUTS=OUTPUT_BLOCK, INPUTS=input_block, num_warps=4, num_stages=4,
        )  # fmt: skip
        return out

    def combine(self, outputs: Tensor, weights: Tensor) -> Tensor:
        width = outputs.shape[1]
        block = 512
        result = outputs.new_empty(self.tokens, width)
        _combine[self.tokens, triton.cdiv(width, block)](
            outputs, weights, self.chosen, self.live, result, self.first_expert, self.local_experts, width,
            TOP_K=self.top_k, TOP_K_PAD=self.top_k_pad, BLOCK=block,
        )  # fmt: skip
        return result


@triton.jit
def _within_best_groups(ranked, group, KEPT: tl.constexpr, GROUPS_PAD: tl.constexpr, SIZE_PAD: tl.constexpr):
    """Masks the experts outside the best groups. A group is as good as its two best experts together."""
    is_best = tl.arange(0, SIZE_PAD)[None] == tl.argmax(ranked, 1)[:, None]
    group_score = tl.max(ranked, 1) + tl.max(tl.where(is_best, float("-inf"), ranked), 1)
    is_kept = tl.zeros([GROUPS_PAD], tl.int32)
    for _ in tl.static_range(KEPT):
        best = group == tl.argmax(group_score, 0)
        is_kept = tl.where(best, 1, is_kept)
        group_score = tl.where(best, float("-inf"), group_score)
    return tl.where(is_kept[:, None] > 0, ranked, float("-inf"))


@triton.jit
def _select_experts(
    logits, bias, correction, chosen, weights, scale, NORMALIZED: tl.constexpr, KEPT: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, TOP_K: tl.constexpr,
    GROUPS_PAD: tl.constexpr, SIZE_PAD: tl.constexpr, TOP_K_PAD: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, GROUPS_PAD)
    member = tl.arange(0, SIZE_PAD)[None]
    expert = group[:, None] * SIZE + member
    real = (group[:, None] < GROUPS) & (member < SIZE)
    ranked = tl.load(logits + token * GROUPS * SIZE + expert, real, float("-inf"))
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
    picks = tl.zeros([TOP_K_PAD], tl.int32)
    picked_scores = tl.zeros([TOP_K_PAD], tl.float32)
    for pick_index in tl.static_range(TOP_K):
        is_best = real & (ranked == tl.max(ranked))
        pick = tl.min(tl.where(is_best, expert, GROUPS * SIZE - 1))  # in range with NaNs too
        is_pick = real & (expert == pick)
        picks = tl.where(choice == pick_index, pick, picks)
        picked_scores = tl.where(choice == pick_index, tl.sum(tl.where(is_pick, scores, 0.0)), picked_scores)
        ranked = tl.where(is_pick, float("-inf"), ranked)
    if NORMALIZED:
        picked_scores /= tl.sum(picked_scores) + 1e-20
    tl.store(chosen + token * TOP_K + choice, picks, choice < TOP_K)
    tl.store(weights + token * TOP_K + choice, picked_scores * scale, choice < TOP_K)


@triton.jit(do_not_specialize=["first_expert", "tokens"])
def _list_pairs(
    chosen,
    live,
    pair_lists,
    list_lengths,
    first_expert,
    tokens,
    TOP_K: tl.constexpr,
    TOP_K_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
):
    expert = tl.program_id(0)
    choice = tl.arange(0, TOP_K_PAD)[None]
    length = 0
    for start in range(0, tokens, BLOCK):
        token = start + tl.arange(0, BLOCK)
        pairs = token[:, None] * TOP_K + choice
        matches = tl.load(chosen + pairs, (token < tokens)[:, None] & (choice < TOP_K), -1) == first_expert + expert
        pair = tl.max(tl.where(matches, pairs, -1), 1)
        found = ((pair >= 0) & (tl.load(live + token, token < tokens, 0) > 0)).to(tl.int32)
        tl.store(pair_lists + expert * tokens + length + tl.cumsum(found, 0) - 1, pair, found > 0)
        length += tl.sum(found)
    tl.store(list_lengths + expert, length)


@triton.jit(do_not_specialize=["tokens"])
def _product(
    inputs, matrices, offsets, biases, out, pair_lists, list_lengths, tokens,
    PAIRS_PER_INPUT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    PAIRS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """Multiplies with the weights on the left, since tensor cores want that side tall and an expert has few pairs."""
    expert = tl.program_id(2)
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    length = tl.load(list_lengths + expert)
    if offsets is None:
        matrix = matrices + expert.to(tl.int64) * WIDTH * DEPTH
    else:
        matrix = matrices + tl.multiple_of(tl.load(offsets + expert), 8)
    for start in range(tl.program_id(1) * PAIRS, length, tl.num_programs(1) * PAIRS):
        list_index = start + tl.arange(0, PAIRS)
        pair = tl.load(pair_lists + expert * tokens + list_index, list_index < length, 0).to(tl.int64)
        total = tl.zeros([OUTPUTS, PAIRS], tl.float32)
        for first_input in range(0, DEPTH, INPUTS):
            d = (first_input + tl.arange(0, INPUTS))[None]
            weights = tl.load(matrix + output[:, None] * DEPTH + d, (output < WIDTH)[:, None] & (d < DEPTH), 0.0)
            source = inputs + (pair // PAIRS_PER_INPUT)[:, None] * DEPTH + d
            x = tl.load(source, (list_index < length)[:, None] & (d < DEPTH), 0.0)
            total = tl.dot(weights, tl.trans(x), total, input_precision="ieee")
        if biases is not None:
            total += tl.load(biases + expert * WIDTH + output, output < WIDTH, 0.0).to(tl.float32)[:, None]
        target = out + pair[None] * WIDTH + output[:, None]
        tl.store(target, total, (list_index < length)[None] & (output < WIDTH)[:, None])


@triton.jit(do_not_specialize=["first_expert"])
def _combine(
    outputs, weights, chosen, live, result, first_expert, local_experts, width,
    TOP_K: tl.constexpr, TOP_K_PAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    choice = tl.arange(0, TOP_K_PAD)
    pair = token * TOP_K + choice
    expert = tl.load(chosen + pair, choice < TOP_K, -1) - first_expert
    computed = (expert >= 0) & (expert < local_experts) & (tl.load(live + token) > 0)
    source = outputs + pair[:, None] * width + columns[None]
    parts = tl.load(source, computed[:, None] & (columns < width)[None], 0.0)
    total = tl.sum(parts.to(tl.float32) * tl.load(weights + pair, computed, 0.0)[:, None], 0)
    tl.store(result + token * width + columns, total, columns < width)
