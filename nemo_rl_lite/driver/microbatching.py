"""Assigns a batch's samples to data-parallel ranks and microbatches.

Invariants: every sample is assigned exactly once; every rank gets the same number of microbatches, some perhaps
empty; a microbatch's padded length is within the budget unless it is a single sample; a group's samples stand
next to each other within a microbatch, and stay in one unless the budget or idle ranks demand otherwise.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from nemo_rl_lite.planning.layout import Padding, ceil_div, round_up
from nemo_rl_lite.planning.packing import group_by_prompt, segment_lengths
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.batch import SampleShape
from nemo_rl_lite.protocol.types import Sample

type Shapes = Sequence[Sample | SampleShape]


@dataclass(frozen=True)
class _Piece:
    """Samples that go into one microbatch together."""

    members: list[int]
    tokens: int


def assign_microbatches(
    samples: Shapes, padding: Padding, budget: int, dp: int, whole_groups: bool = False
) -> list[list[list[int]]]:
    """Returns, for each DP rank and each of its microbatches, the indices of the samples."""
    groups = group_by_prompt(samples)
    total = sum(sum(segment_lengths([samples[index] for index in group], padding)) for group in groups)
    capacity = max(1, budget // padding.microbatch_multiple) * padding.microbatch_multiple
    target = min(capacity, ceil_div(total, dp))
    pieces = []
    for group in groups:
        if whole_groups:
            pieces += _split(samples, group, padding, total, total)
        else:
            pieces += _split(samples, group, padding, target, capacity)
    pieces.sort(key=lambda piece: -piece.tokens)
    return _deal(samples, _pack_into_fewest(pieces, capacity, dp), dp)


def assign_rows(samples: Shapes, plan: Plan, whole_groups: bool) -> list[list[list[int]]]:
    """Does the same for a model that cannot be packed, where a microbatch takes its rows times its longest."""
    dp = plan.layout.dp
    groups = group_by_prompt(samples) if whole_groups else [[index] for index in range(len(samples))]
    widths = [round_up(max(sample.length - 1, plan.least_row), plan.padding.divisor) for sample in samples]
    pieces = [_Piece(group, max(widths[index] for index in group)) for group in groups]
    target = min(plan.microbatch_tokens, ceil_div(sum(widths), dp))
    microbatches: list[list[int]] = []
    room = 0
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        if len(piece.members) > room:
            microbatches.append([])
            room = min(plan.microbatch_tokens // piece.tokens, ceil_div(target, piece.tokens))
        microbatches[-1] += piece.members
        room -= len(piece.members)
    return _deal(samples, microbatches + [[] for _ in range(-len(microbatches) % dp)], dp)


def assign_for(plan: Plan, samples: Shapes, whole_groups: bool = False) -> list[list[list[int]]]:
    if not plan.packs:
        return assign_rows(samples, plan, whole_groups)
    return assign_microbatches(samples, plan.padding, plan.microbatch_tokens, plan.layout.dp, whole_groups)


def _deal(samples: Shapes, microbatches: list[list[int]], dp: int) -> list[list[list[int]]]:
    """Fullest first and back and forth, so that the ranks' loads even out."""
    ranks: list[list[list[int]]] = [[] for _ in range(dp)]
    for index, members in enumerate(microbatches):
        lap, place = divmod(index, dp)
        rank = place if lap % 2 == 0 else dp - 1 - place
        ranks[rank].append(_grouped(samples, members))
    return ranks


def _pack_into_fewest(pieces: list[_Piece], capacity: int, dp: int) -> list[list[int]]:
    """Returns a number of microbatches that is a multiple of `dp`, and about the least that holds the pieces."""
    tokens = sum(min(piece.tokens, capacity) for piece in pieces)
    count = round_up(max(1, ceil_div(tokens, capacity)), dp)
    while True:
        microbatches = _fill(pieces, count, capacity)
        if microbatches is not None:
            return microbatches
        count = round_up(count + 1 + count // 32, dp)


def _split(samples: Shapes, group: list[int], padding: Padding, limit: int, capacity: int) -> list[_Piece]:
    """Cuts a group into pieces of about `limit` tokens, none over `capacity`. Each piece repeats the prompt."""
    if len(group) == 1:
        return [_Piece(group, sum(segment_lengths([samples[group[0]]], padding)))]
    prompt, *completions = segment_lengths([samples[index] for index in group], padding)
    # Where the prompt outweighs the completions, another rank that repeats it would save almost no time.
    room = min(capacity - prompt, max(limit - prompt, prompt))
    pieces = []
    members = [group[0]]
    used = completions[0]
    for index, length in zip(group[1:], completions[1:], strict=True):
        if used + length > room:
            pieces.append(_Piece(members, prompt + used))
            members = []
            used = 0
        members.append(index)
        used += length
    return [*pieces, _Piece(members, prompt + used)]


def _fill(pieces: list[_Piece], count: int, capacity: int) -> list[list[int]] | None:
    """Puts each piece, largest first, in the emptiest of `count` bins. None if they do not fit."""
    bins: list[tuple[int, int, list[int]]] = [(0, index, []) for index in range(count)]
    for piece in pieces:
        load, index, members = bins[0]
        if load and load + piece.tokens > capacity:
            return None
        members.extend(piece.members)
        heapq.heapreplace(bins, (load + piece.tokens, index, members))
    return [members for _, _, members in sorted(bins, key=lambda entry: (-entry[0], entry[1]))]


def _grouped(samples: Shapes, members: list[int]) -> list[int]:
    """Two pieces of one group that met in a bin join again, and share their prompt."""
    return [members[at] for group in group_by_prompt([samples[index] for index in members]) for at in group]
