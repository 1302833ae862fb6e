"""Samples become microbatches. This is the only place that pads, and it pads from the Plan.

A microbatch is a flat run of segments. A segment sees itself causally, and all of its parent if it has one:
a lone sample has no parent, and a completion has its group's prompt. The prompt's last token opens each
completion, so no position has more than one target. A CP rank owns chunks r and 2*CP-1-r of every segment.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nemo_rl_lite.planning.layout import Padding, round_up
from nemo_rl_lite.protocol.batch import SampleShape, starts_of
from nemo_rl_lite.protocol.types import Sample

NO_TARGET = -1


@dataclass(frozen=True)
class Segment:
    """A run of tokens with their targets: a lone sample, a group's shared prompt, or one completion of it."""

    tokens: np.ndarray
    targets: np.ndarray
    parent: int | None = None
    """An earlier segment, by its index."""
    experts: np.ndarray | None = None
    """The experts to replay, as [tokens, layers with experts, top k]."""


@dataclass(frozen=True)
class Spans:
    """Runs of this rank's queries, each with its run of keys. Keys index all CP ranks' tokens, in rank order."""

    queries: np.ndarray
    keys: np.ndarray
    query_lengths: np.ndarray
    key_lengths: np.ndarray


@dataclass(frozen=True)
class Scans:
    """The whole microbatch's segments without their padding, for recurrent layers. Each has at least one token."""

    tokens: np.ndarray
    """Segment after segment, where each token is among those of all CP ranks, in rank order."""
    lengths: np.ndarray
    parents: np.ndarray
    """The segment from whose last state each starts, or -1."""


@dataclass(frozen=True)
class Microbatch:
    """One CP rank's part of a packed microbatch. `tokens`, `positions`, `counts` and `segments` are [tokens]."""

    tokens: np.ndarray
    positions: np.ndarray
    own: Spans
    """Causal, with the last query at the last key."""
    prefix_spans: Spans | None
    """Completions against their whole prompt."""
    windowed: Spans | None
    """For layers with a sliding window: causal, with all the keys that the window reaches, be they the prompt's."""
    scans: Scans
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
    """The experts to replay, as [tokens, layers with experts, top k]."""


@dataclass(frozen=True)
class Rows:
    """A microbatch that is not packed. Its fields mean what a `Microbatch`'s do, with the rows laid end to end."""

    tokens: np.ndarray
    """[samples, tokens], padded at the end, where a causal model needs no mask."""
    trained_at: np.ndarray
    targets: np.ndarray
    target_indices: np.ndarray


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
        first = samples[group[0]]
        shared = 0
        parent = None
        if len(group) > 1 and first.prompt_length > 1:
            shared = first.prompt_length - 1
            parent = len(segments)
            experts = first.routing.from_token(0)[:shared] if first.routing else None
            segments.append(Segment(first.tokens[:shared], np.full(shared, NO_TARGET), None, experts))
        for sample in (samples[index] for index in group):
            is_alike = np.array_equal(sample.tokens[: sample.prompt_length], first.tokens[: first.prompt_length])
            if not is_alike and max(sample.prompt_length, first.prompt_length) > 1:  # one token is never shared
                raise ValueError(f"The samples of group {first.group} have different prompts.")
            targets = np.where(sample.mask, sample.tokens.astype(np.int64), NO_TARGET)
            experts = sample.routing.from_token(shared) if sample.routing else None
            segments.append(Segment(sample.tokens[shared:-1], targets[shared + 1 :], parent, experts))
    return segments


def segment_lengths(group: Sequence[Sample | SampleShape], padding: Padding) -> list[int]:
    """Returns the padded lengths of one group's shared prompt, which may be 0, and of its samples' segments."""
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
    """Returns one CP rank's part. With no segments it is all padding, so that an idle rank joins every collective."""
    lengths = [round_up(len(segment.tokens), padding.divisor) for segment in segments]
    filler = microbatch_length(sum(lengths), padding, at_least) - sum(lengths)
    if filler:
        segments = [*segments, Segment(np.empty(0), np.empty(0))]
        lengths.append(filler)
    padded = np.array(lengths)
    starts = starts_of(padded)
    real = np.array([len(segment.tokens) for segment in segments])
    parents = np.array([-1 if segment.parent is None else segment.parent for segment in segments])
    has_parent = parents >= 0

    filled = runs(starts, real)
    tokens = np.zeros(padded.sum(), np.int64)
    tokens[filled] = np.concatenate([segment.tokens for segment in segments])
    targets = np.full(padded.sum(), NO_TARGET)
    targets[filled] = np.concatenate([segment.targets for segment in segments])
    positions = runs(np.where(has_parent, real[parents], 0), padded)
    counts = np.zeros(len(tokens), np.int64)
    counts[filled] = np.bincount(parents[has_parent], minlength=len(real)).clip(1).repeat(real)
    experts = _replayed_experts(segments, filled, len(tokens))

    share = _CpShare(starts, padded, real, parents, cp, cp_rank)
    mine = share.token_indices
    trained = targets != NO_TARGET
    trained_at = np.flatnonzero(trained[mine])
    my_targets = mine[trained_at]
    return Microbatch(
        tokens=tokens[mine],
        positions=positions[mine],
        own=share.own_spans(),
        prefix_spans=share.prefix_spans() if has_parent.any() else None,
        windowed=share.windowed_spans(window) if window else None,
        scans=share.scans(parents),
        counts=counts[mine],
        trained_at=trained_at,
        targets=targets[my_targets],
        target_indices=trained.cumsum()[my_targets] - 1,
        segments=np.arange(len(segments)).repeat(padded)[mine],
        experts=None if experts is None else experts[mine],
    )


def pad_rows(samples: Sequence[Sample], padding: Padding, at_least: int, at_most: int) -> Rows:
    """Returns the samples as rows, for a model that cannot be packed. With no samples there is one row of padding."""
    longest = max((sample.length - 1 for sample in samples), default=1)
    width = min(round_up(max(longest, at_least), padding.divisor), at_most)
    tokens = np.zeros((max(1, len(samples)), width), np.int64)
    targets = np.full(tokens.shape, NO_TARGET)
    for row, sample in enumerate(samples):
        tokens[row, : sample.length - 1] = sample.tokens[:-1]
        targets[row, : sample.length - 1] = np.where(sample.mask, sample.tokens.astype(np.int64), NO_TARGET)[1:]
    trained_at = np.flatnonzero(targets != NO_TARGET)
    return Rows(tokens, trained_at, targets.ravel()[trained_at], np.arange(len(trained_at)))


class _CpShare:
    """The chunks of a microbatch that one CP rank owns, and the keys that their queries attend to."""

    def __init__(
        self, starts: np.ndarray, padded: np.ndarray, real: np.ndarray, parents: np.ndarray, cp: int, cp_rank: int
    ) -> None:
        """The arrays have an entry for each segment: its start, its lengths, and its parent's index or -1."""
        self._starts = starts
        self._real = real
        chunks = [_chunks(starts, padded, cp, rank) for rank in range(cp)]
        owned = [runs(chunk_starts, chunk_lengths) for chunk_starts, chunk_lengths in chunks]
        self.token_indices = owned[cp_rank]
        self._gathered_at = np.argsort(np.concatenate(owned))
        """Where each token's key is, once the keys of all CP ranks are gathered."""

        # These have an entry for each of this rank's chunks.
        chunk_starts, self._lengths = chunks[cp_rank]
        chunks_per_segment = len(chunk_starts) // len(starts)
        self._segment_starts = starts.repeat(chunks_per_segment)
        self._parents = parents.repeat(chunks_per_segment)
        self._ends = chunk_starts + self._lengths
        self._visible = self._ends - self._segment_starts
        """The keys of its own segment that a chunk's last query sees."""

    def own_spans(self) -> Spans:
        keys = self._keys(self._segment_starts, self._visible)
        return Spans(np.arange(len(self.token_indices)), keys, self._lengths, self._visible)

    def prefix_spans(self) -> Spans:
        parent_of_query = self._parents.repeat(self._lengths)
        queries = np.flatnonzero(parent_of_query >= 0)
        queries = queries[parent_of_query[queries].argsort(kind="stable")]
        prompts, query_lengths = np.unique(parent_of_query[queries], return_counts=True)
        prompt_lengths = self._real[prompts]
        return Spans(queries, self._keys(self._starts[prompts], prompt_lengths), query_lengths, prompt_lengths)

    def windowed_spans(self, window: int) -> Spans:
        """Each chunk takes the end of its prompt, as far as the window reaches into that, and then its own keys."""
        reach = self._lengths + window - 1
        prompt_lengths = np.where(self._parents >= 0, self._real[self._parents], 0)
        from_prompt = np.clip(reach - self._visible, 0, prompt_lengths)
        from_segment = np.minimum(reach, self._visible)
        lengths = np.column_stack([from_prompt, from_segment])
        ends = np.column_stack([self._starts[self._parents] + prompt_lengths, self._ends])
        keys = self._keys((ends - lengths).ravel(), lengths.ravel())
        return Spans(np.arange(len(self.token_indices)), keys, self._lengths, lengths.sum(1))

    def scans(self, parents: np.ndarray) -> Scans:
        """A microbatch of padding alone scans one token, so that every weight gets a gradient."""
        kept = np.flatnonzero(self._real)
        if not len(kept):
            return Scans(np.zeros(1, int), np.ones(1, int), np.full(1, -1))
        lengths = self._real[kept]
        kept_parents = np.where(parents[kept] < 0, -1, kept.searchsorted(parents[kept]))
        return Scans(self._keys(self._starts[kept], lengths), lengths, kept_parents)

    def _keys(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return self._gathered_at[runs(starts, lengths)]


def runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, joined."""
    return np.arange(lengths.sum()) + (starts - starts_of(lengths)).repeat(lengths)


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
