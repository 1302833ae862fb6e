"""Samples become microbatches. This is the only place that pads, and it pads from the Plan.

A microbatch is a flat run of segments. A segment sees itself causally, and all of its parent if it has one:
a lone sample has no parent, and a completion has its group's prompt. The prompt's last token opens each
completion, so no position has more than one target. A CP rank owns chunks r and 2*CP-1-r of every segment.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nemo_rl_lite.planning.layout import Padding, round_up
from nemo_rl_lite.protocol.batch import SampleShape
from nemo_rl_lite.protocol.types import Sample

NO_TARGET = -1


@dataclass(frozen=True)
class Segment:
    tokens: np.ndarray
    targets: np.ndarray
    parent: int | None = None
    """An earlier segment, by its index."""
    experts: np.ndarray | None = None
    """Those to replay, as [tokens, layers with experts, top k]."""


@dataclass(frozen=True)
class Spans:
    """Runs of this rank's queries, each with its run of keys. Keys index all CP ranks' tokens, in rank order."""

    queries: np.ndarray
    keys: np.ndarray
    query_lengths: np.ndarray
    key_lengths: np.ndarray


@dataclass(frozen=True)
class Microbatch:
    """One CP rank's part."""

    tokens: np.ndarray
    positions: np.ndarray
    own: Spans
    """Causal, with the last query at the last key."""
    prefix_spans: Spans | None
    """Completions against their whole prompt."""
    windowed: Spans | None
    """For layers with a sliding window: causal, with all the keys that the window reaches, be they the prompt's."""
    counts: np.ndarray
    """How many samples each token is part of. 0 for padding."""
    trained_at: np.ndarray
    """Which of this rank's tokens have a target."""
    targets: np.ndarray
    target_indices: np.ndarray
    """Where each of this rank's targets stands among those of the whole microbatch, in the samples' order."""
    segments: np.ndarray
    """The index of each token's segment."""
    experts: np.ndarray | None
    """Those to replay, as [tokens, layers with experts, top k]."""


def group_by_prompt(samples: Sequence[Sample | SampleShape]) -> list[list[int]]:
    """The samples' indices, with each group's together."""
    members: dict[object, list[int]] = {}
    for index, sample in enumerate(samples):
        members.setdefault(("alone", index) if sample.group is None else sample.group, []).append(index)
    return list(members.values())


def to_segments(samples: Sequence[Sample]) -> list[Segment]:
    """Each group's samples must be next to each other. Targets then keep the samples' order."""
    segments: list[Segment] = []
    for group in group_by_prompt(samples):
        assert group == list(range(group[0], group[-1] + 1))
        first, shared, parent = samples[group[0]], 0, None
        if len(group) > 1 and first.prompt_length > 1:
            shared, parent = first.prompt_length - 1, len(segments)
            experts = first.routing.from_token(0)[:shared] if first.routing else None
            segments.append(Segment(first.tokens[:shared], np.full(shared, NO_TARGET), None, experts))
        for sample in (samples[index] for index in group):
            if not np.array_equal(sample.tokens[: sample.prompt_length], first.tokens[: first.prompt_length]):
                raise ValueError(f"The samples of group {first.group} have different prompts.")
            targets = np.where(sample.mask, sample.tokens.astype(np.int64), NO_TARGET)
            experts = sample.routing.from_token(shared) if sample.routing else None
            segments.append(Segment(sample.tokens[shared:-1], targets[shared + 1 :], parent, experts))
    return segments


def segment_lengths(group: Sequence[Sample | SampleShape], padding: Padding) -> list[int]:
    """The padded lengths of one family's shared prompt, which may be empty, and of its samples' own segments."""
    shared = group[0].prompt_length - 1 if len(group) > 1 else 0
    lengths = [sample.length - 1 - shared for sample in group]
    return [round_up(length, padding.divisor) for length in [shared, *lengths]]


def microbatch_length(tokens: int, padding: Padding, at_least: int = 1) -> int:
    """The length of a microbatch whose padded segments add up to `tokens`."""
    return round_up(max(tokens, at_least), padding.microbatch_multiple)


def pack(
    segments: Sequence[Segment],
    padding: Padding,
    cp: int = 1,
    cp_rank: int = 0,
    at_least: int = 1,
    window: int | None = None,
) -> Microbatch:
    """With no segments, the result is all padding: a rank without work still makes every collective call."""
    lengths = [round_up(len(segment.tokens), padding.divisor) for segment in segments]
    if filler := microbatch_length(sum(lengths), padding, at_least) - sum(lengths):
        segments, lengths = [*segments, Segment(np.empty(0), np.empty(0))], [*lengths, filler]
    padded = np.array(lengths)
    starts = padded.cumsum() - padded
    real = np.array([len(segment.tokens) for segment in segments])
    parents = np.array([-1 if segment.parent is None else segment.parent for segment in segments])

    tokens, targets = np.zeros(padded.sum(), np.int64), np.full(padded.sum(), NO_TARGET)
    filled = runs(starts, real)
    tokens[filled] = np.concatenate([segment.tokens for segment in segments])
    targets[filled] = np.concatenate([segment.targets for segment in segments])
    positions = runs(np.where(parents >= 0, real[parents], 0), padded)

    chunks = [_chunks(starts, padded, cp, rank) for rank in range(cp)]
    owned = [runs(*chunk) for chunk in chunks]
    gathered_at = np.argsort(np.concatenate(owned))
    mine, (chunk_starts, chunk_lengths) = owned[cp_rank], chunks[cp_rank]

    segment_starts, chunk_parents = (array.repeat(len(chunk_starts) // len(starts)) for array in (starts, parents))
    seen = chunk_starts + chunk_lengths - segment_starts
    own = Spans(np.arange(len(mine)), gathered_at[runs(segment_starts, seen)], chunk_lengths, seen)

    prefix_spans = None
    if (parents >= 0).any():
        parent_of = parents.repeat(padded // cp)
        children = np.flatnonzero(parent_of >= 0)
        children = children[parent_of[children].argsort(kind="stable")]
        prompts, query_lengths = np.unique(parent_of[children], return_counts=True)
        prefix_spans = Spans(children, gathered_at[runs(starts[prompts], real[prompts])], query_lengths, real[prompts])

    windowed = None
    if window:
        reach, prompt_lengths = chunk_lengths + window - 1, np.where(chunk_parents >= 0, real[chunk_parents], 0)
        taken = np.c_[np.clip(reach - seen, 0, prompt_lengths), np.minimum(reach, seen)]
        firsts = np.c_[starts[chunk_parents] + prompt_lengths, segment_starts + seen] - taken
        windowed = Spans(own.queries, gathered_at[runs(firsts.ravel(), taken.ravel())], chunk_lengths, taken.sum(1))

    counts = np.zeros(len(tokens), np.int64)
    counts[filled] = np.bincount(parents[parents >= 0], minlength=len(real)).clip(1).repeat(real)
    trained = targets != NO_TARGET
    trained_at = np.flatnonzero(trained[mine])
    where = mine[trained_at]
    experts = _replayed_experts(segments, filled, len(tokens))
    return Microbatch(
        tokens=tokens[mine],
        positions=positions[mine],
        own=own,
        prefix_spans=prefix_spans,
        windowed=windowed,
        counts=counts[mine],
        trained_at=trained_at,
        targets=targets[where],
        target_indices=trained.cumsum()[where] - 1,
        segments=np.arange(len(segments)).repeat(padded)[mine],
        experts=None if experts is None else experts[mine],
    )


def runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, joined."""
    return np.arange(lengths.sum()) + (starts - (lengths.cumsum() - lengths)).repeat(lengths)


def _replayed_experts(segments: Sequence[Segment], filled: np.ndarray, length: int) -> np.ndarray | None:
    """`filled` are the places of the tokens that are not padding."""
    given = [segment.experts for segment in segments if segment.experts is not None]
    if not given:
        return None
    if sum(map(len, given)) != len(filled):
        raise ValueError("Either all samples have a routing to replay, or none.")
    _, layers, top_k = given[0].shape
    experts = np.tile(np.arange(top_k, dtype=given[0].dtype), (length, layers, 1))  # padding's must differ too
    experts[filled] = np.concatenate(given)
    return experts


def _chunks(starts: np.ndarray, lengths: np.ndarray, cp: int, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The starts and lengths of the chunks that one CP rank owns."""
    if cp == 1:
        return starts, lengths
    size = lengths // (2 * cp)
    return np.stack([starts + rank * size, starts + (2 * cp - 1 - rank) * size], 1).ravel(), size.repeat(2)
