"""Many samples as a few flat arrays, which are cheap to hold, to slice and to send."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nemo_rl_lite.protocol.types import Routing, Sample


class SampleShape(NamedTuple):
    """All that the assignment to microbatches needs to know of a sample."""

    length: int
    prompt_length: int
    group: int | None


@dataclass(frozen=True)
class Batch:
    """Samples in columns. Sample `i` owns `lengths[i]` entries from `starts[i]` on, in each of the token columns.

    `select` and `with_values` share the token columns with the batch that they came from, and copy no token.
    """

    # Token columns.
    tokens: np.ndarray
    mask: np.ndarray
    token_values: Mapping[str, np.ndarray]
    # Sample columns.
    starts: np.ndarray
    lengths: np.ndarray
    trained_lengths: np.ndarray
    prompt_lengths: np.ndarray
    groups: Sequence[int | None]
    routings: Sequence[Routing | None]
    sample_values: Mapping[str, np.ndarray] = field(default_factory=dict)
    """One number for each sample. A worker repeats it for each of the sample's tokens."""

    @classmethod
    def from_samples(cls, samples: Sequence[Sample]) -> Batch:
        if not samples:
            raise ValueError("A batch needs at least one sample.")
        names = samples[0].values.keys()
        for sample in samples:
            if sample.values.keys() != names:
                uneven = ", ".join(sorted(sample.values.keys() ^ names))
                raise ValueError(f"Every sample needs the same values, and only some have {uneven}.")
        lengths = np.array([sample.length for sample in samples])
        return cls(
            tokens=np.concatenate([sample.tokens for sample in samples]),
            mask=np.concatenate([sample.mask for sample in samples]),
            token_values={name: np.concatenate([sample.values[name] for sample in samples]) for name in names},
            starts=starts_of(lengths),
            lengths=lengths,
            trained_lengths=np.array([sample.trained_tokens for sample in samples]),
            prompt_lengths=np.array([sample.prompt_length for sample in samples]),
            groups=[sample.group for sample in samples],
            routings=[sample.routing for sample in samples],
        )

    @classmethod
    def concatenate(cls, batches: Sequence[Batch]) -> Batch:
        """Joins batches that have the same values. Their groups stay apart, under new numbers."""
        batches = [batch for batch in batches if len(batch)]
        if len(batches) == 1:
            return batches[0]
        numbers: dict[tuple[int, int], int] = {}
        samples = []
        for index, batch in enumerate(batches):
            for sample in batch.to_samples():
                if sample.group is None:
                    samples.append(sample)
                else:
                    group = numbers.setdefault((index, sample.group), len(numbers))
                    samples.append(replace(sample, group=group))
        return cls.from_samples(samples)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def shapes(self) -> list[SampleShape]:
        return list(map(SampleShape, self.lengths.tolist(), self.prompt_lengths.tolist(), self.groups))

    def select(self, indices: Sequence[int] | np.ndarray) -> Batch:
        """Returns the samples with these indices, in this order."""
        chosen = np.asarray(indices)
        if len(chosen) and chosen.dtype.kind not in "iu":
            raise ValueError("A batch selects by integer indices. For a mask, pass np.flatnonzero(mask).")
        chosen = chosen.astype(int)
        return replace(
            self,
            starts=self.starts[chosen],
            lengths=self.lengths[chosen],
            trained_lengths=self.trained_lengths[chosen],
            prompt_lengths=self.prompt_lengths[chosen],
            groups=[self.groups[index] for index in chosen.tolist()],
            routings=[self.routings[index] for index in chosen.tolist()],
            sample_values={name: column[chosen] for name, column in self.sample_values.items()},
        )

    def with_values(self, **values: ArrayLike) -> Batch:
        """Returns a copy with more values for the loss, each of which has one number for each sample."""
        columns = {name: np.asarray(value, np.float32) for name, value in values.items()}
        for name, column in columns.items():
            if column.shape != (len(self),):
                raise ValueError(f"{name} has the shape {column.shape}, and the batch has {len(self)} samples.")
        return replace(self, sample_values={**self.sample_values, **columns})

    def compact(self) -> Batch:
        """Returns a copy whose token columns hold its own samples alone, in their order."""
        spans = self._spans()

        def gather(column: np.ndarray) -> np.ndarray:
            return np.concatenate([column[:0], *(column[span] for span in spans)])

        return replace(
            self,
            tokens=gather(self.tokens),
            mask=gather(self.mask),
            token_values={name: gather(column) for name, column in self.token_values.items()},
            starts=starts_of(self.lengths),
        )

    def to_samples(self) -> list[Sample]:
        """Returns the samples, whose arrays are views of the columns."""
        samples = []
        for index, span in enumerate(self._spans()):
            tokens = self.tokens[span]
            values = {name: column[span] for name, column in self.token_values.items()}
            for name, column in self.sample_values.items():
                values[name] = np.broadcast_to(column[index], len(tokens))
            prompt_length = int(self.prompt_lengths[index])
            sample = Sample(tokens, self.mask[span], self.groups[index], prompt_length, values, self.routings[index])
            samples.append(sample)
        return samples

    def _spans(self) -> list[slice]:
        return list(map(slice, self.starts.tolist(), (self.starts + self.lengths).tolist()))


@dataclass(frozen=True)
class Shard:
    """One DP rank's part of a batch, with its samples in the order of its microbatches."""

    key: int
    """Names the batch, for the log-probs that workers store with it."""
    batch: Batch
    """It is compact."""
    microbatch_sizes: Sequence[int]
    """The number of samples in each microbatch, which may be 0."""

    def with_logprobs(self, name: str, logprobs: np.ndarray) -> Shard:
        """Returns a copy with one more value, from a number for each trained token."""
        column = np.zeros(len(self.batch.tokens), np.float32)
        column[self.batch.mask] = logprobs
        batch = replace(self.batch, token_values={**self.batch.token_values, name: column})
        return replace(self, batch=batch)

    def without_routing(self) -> Shard:
        return replace(self, batch=replace(self.batch, routings=[None] * len(self.batch)))

    def microbatches(self) -> list[list[Sample]]:
        samples = self.batch.to_samples()
        starts = starts_of(np.array(self.microbatch_sizes)).tolist()
        return [samples[start : start + size] for start, size in zip(starts, self.microbatch_sizes, strict=True)]


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Returns where each run starts, if runs of these lengths are laid end to end."""
    return lengths.cumsum() - lengths
