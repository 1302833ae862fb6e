"""The dataset of a run: an index over memory-mapped parts, one for each source."""

import hashlib
import pickle
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nemo_rl_lite.data import pairs
from nemo_rl_lite.data.cache.indexed_dataset import IndexedDataset
from nemo_rl_lite.data.cache.store import digest
from nemo_rl_lite.data.prompt import Prompt
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.protocol.types import Sample

ROW_NUMBERS_FILE = "numbers.npy"


class Part:
    """The rows of one cache entry."""

    lengths: np.ndarray
    names: Sequence[str] = ("",)
    """The names of its sources, for metrics."""

    def __init__(self, folder: Path, metadata: dict[str, Any]) -> None:
        self.identity: str = metadata.get("identity") or folder.name
        """Rows whose tokens are those of format 1 keep their identity from then, so that their runs resume."""
        self.columns: list[str] = metadata["columns"]
        self.dropped: int = metadata["dropped"]
        self.highest_token: int = metadata["highest_token"]

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The row's tokens, and its mask, a pair's flags or its pickled prompt."""
        raise NotImplementedError

    def source_of(self, index: int) -> str:
        return self.names[0]

    def number_of(self, index: int) -> int | None:
        """The row's place in its source."""
        return None if self.dropped else index


class TokenisedPart(Part):
    """The rows of a source that was tokenised here."""

    def __init__(self, folder: Path, metadata: dict[str, Any]) -> None:
        super().__init__(folder, metadata)
        self._tokens = IndexedDataset(folder / "tokens")
        self._payloads = IndexedDataset(folder / "notes")
        self.lengths = self._tokens.lengths
        has_numbers = ROW_NUMBERS_FILE in metadata["sizes"]  # an entry of format 1 does not
        self._numbers = np.load(folder / ROW_NUMBERS_FILE, mmap_mode="r") if has_numbers else None

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self._tokens[index], self._payloads[index]

    def number_of(self, index: int) -> int | None:
        return super().number_of(index) if self._numbers is None else int(self._numbers[index])


class Dataset:
    """The training or validation rows, in the order of their files or of their blend."""

    def __init__(self, parts: Sequence[Part], order: np.ndarray | None = None, dropped: int | None = None) -> None:
        """`order` counts through the parts' rows laid end to end."""
        self._parts = parts
        self._starts = np.cumsum([0, *(len(part.lengths) for part in parts)])
        self._order = np.arange(self._starts[-1]) if order is None else order
        self.dropped = sum(part.dropped for part in parts) if dropped is None else dropped
        self.columns = frozenset(name for part in parts for name in part.columns)
        self.is_mix = sum(len(part.names) for part in parts) > 1

    def __len__(self) -> int:
        return len(self._order)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.concatenate([part.lengths for part in self._parts], dtype=np.int64)[self._order]

    @cached_property
    def fingerprint(self) -> str:
        """Equal for the same rows in the same order, wherever their files lie."""
        return digest([part.identity for part in self._parts], hashlib.sha256(self._order.data).hexdigest())

    def sample(self, index: int) -> Sample:
        tokens, mask = self._read(index)
        return Sample(tokens, mask.astype(bool))

    def pair(self, index: int, group: int) -> list[Sample]:
        """Returns the chosen sample and the rejected one, as this group."""
        return pairs.samples_of(*self._read(index), group)

    def prompt(self, index: int) -> Prompt:
        tokens, payload = self._read(index)
        content, columns, *start = pickle.loads(payload.data)
        part, at = self._find(index)
        columns = dict.fromkeys(sorted(self.columns)) | columns
        return Prompt(tokens, content, columns, part.source_of(at), part.number_of(at), *start)

    def source(self, index: int) -> str:
        part, at = self._find(index)
        return part.source_of(at)

    def first(self, count: int | None) -> Sequence[int]:
        """The indices of so many rows, or of all. Each part gives its own first ones, in proportion to its size."""
        if count is None or count >= len(self):
            return range(len(self))
        parts = np.searchsorted(self._starts, self._order, side="right")
        depths = np.empty(len(self))
        for part in np.unique(parts):
            members = np.flatnonzero(parts == part)
            depths[members] = np.arange(len(members)) / len(members)
        return sorted(np.argsort(depths, kind="stable")[:count].tolist())

    def split(self, share: float | Sequence[float | None], seed: int) -> tuple["Dataset", "Dataset"]:
        """The rows that are left, and a random share of at least one that is held out: of all, or of each part."""
        if isinstance(share, Sequence):
            by_part = zip(self._rows_by_part(), share, strict=True)
            held = np.concatenate([_held_out(len(rows), own or 0, seed) for rows, own in by_part])
        else:
            held = _held_out(len(self), share, seed)
        return Dataset(self._parts, self._order[~held]), Dataset(self._parts, self._order[held], dropped=0)

    def repeated(self, times: Sequence[int]) -> "Dataset":
        """Returns a dataset in which each part's rows follow one another so many times."""
        tiled = [np.tile(rows, count) for rows, count in zip(self._rows_by_part(), times, strict=True)]
        return Dataset(self._parts, np.concatenate(tiled), self.dropped)

    def followed_by(self, other: "Dataset") -> "Dataset":
        order = np.concatenate([self._order, other._order + self._starts[-1]])
        return Dataset([*self._parts, *other._parts], order, self.dropped + other.dropped)

    def blend(self, weights: Sequence[float], seed: int) -> "Dataset":
        """Returns a dataset of the same size, in which each part has its weight's share, evenly interleaved.

        A part gives all its rows as often as they fit its share, then a random choice of them.
        """
        bounds = np.round(np.cumsum([0, *weights]) / sum(weights) * len(self)).astype(int)
        random = np.random.default_rng([seed, 0, 2])
        chosen = []
        positions = []
        for number, (rows, count) in enumerate(zip(self._rows_by_part(), np.diff(bounds), strict=True), 1):
            if not len(rows) or not count:
                cause = f"its weight is too small for {len(self):,} rows" if len(rows) else "all are held out"
                raise UserError(f"Source {number} of data.train.data_path gives the blend no row: {cause}.")
            chosen.append(np.tile(rows, count // len(rows)))
            chosen.append(np.sort(random.choice(rows, count % len(rows), replace=False)))
            positions.append((np.arange(count) + 0.5) / count)
        interleaving = np.argsort(np.concatenate(positions), kind="stable")
        return Dataset(self._parts, np.concatenate(chosen)[interleaving])

    def _rows_by_part(self) -> list[np.ndarray]:
        """The parts must not be interleaved yet."""
        return np.split(self._order, np.searchsorted(self._order, self._starts[1:-1]))

    def _find(self, index: int) -> tuple[Part, int]:
        row = self._order[index]
        part = int(np.searchsorted(self._starts, row, side="right")) - 1
        return self._parts[part], int(row - self._starts[part])

    def _read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        part, at = self._find(index)
        tokens, payload = part.read(at)
        return tokens.astype(np.int64), payload


def _held_out(rows: int, share: float, seed: int) -> np.ndarray:
    held = np.zeros(rows, bool)
    if not share:
        return held
    if rows < 2:
        raise UserError("data.train.split_validation_size needs at least two rows, and there is one.")
    count = min(max(round(share * rows), 1), rows - 1)
    held[np.random.default_rng([seed, 0, 1]).choice(rows, count, replace=False)] = True
    return held
