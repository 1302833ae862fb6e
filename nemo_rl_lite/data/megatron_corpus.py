"""Megatron `.bin`/`.idx` corpora, cut into windows and blended by Megatron-core's own builder."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from nemo_rl_lite.data.cache.indexed_dataset import IndexedDataset
from nemo_rl_lite.data.cache.store import Cache, LegacyKey
from nemo_rl_lite.data.dataset import Part
from nemo_rl_lite.data.sources import Source
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.storage.checksums import file_digest

with warnings.catch_warnings(action="ignore"):  # about GPU libraries, which datasets do not use
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig


class _SingleProcessBuilder(BlendedMegatronDatasetBuilder):
    """A builder that never waits for other ranks. In 0.21 a single prefix keeps its barrier even in a fast load."""

    @staticmethod
    def build_generic_dataset(cls: Any, is_built_on_rank: Any, synchronize_ranks: bool, *args: Any) -> Any:
        return cls(*args)

    def _build_megatron_datasets_parallel(self, prefixes: list[str], split: Any, sizes: list[Any]) -> list[list[Any]]:
        built = [
            self._build_megatron_dataset_splits(prefix, split, size, False)
            for prefix, size in zip(prefixes, sizes, strict=True)
        ]
        return [list(datasets) for datasets in zip(*built, strict=True)]


class CorpusPart(Part):
    """A blend of corpora, as windows of `length` tokens. All tokens of a window but the first are trained."""

    def __init__(
        self, sources: list[Source], weights: Sequence[float] | None, length: int, seed: int, cache: Cache
    ) -> None:
        self._prefixes = [source.prefix for source in sources]
        self._length = length
        self._seed = seed
        self._weights = list(weights) if weights and len(sources) > 1 else None
        name = self._prefixes, self._weights, length, seed

        def content() -> Any:  # Megatron's own key covers the paths but not the contents
            return name, [file_digest(file) for source in sources for file in source.files()]

        folder, metadata = cache.entry(", ".join(self._prefixes), name, content, self._build, LegacyKey(name, content))
        super().__init__(folder, metadata)
        self._windows = self._dataset(folder, metadata["size"], fast=True)
        self.lengths = np.broadcast_to(length, len(self._windows))

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        window = self._windows[index]
        tokens = np.append(window["tokens"].numpy(), window["labels"].numpy()[-1])
        return tokens, np.arange(self._length) > 0

    def source_of(self, index: int) -> str:
        if len(self.names) == 1:  # spares reading the window again
            return self.names[0]
        return self.names[int(self._windows[index].get("dataset_id", 0))]

    def _build(self, folder: Path) -> dict[str, Any]:
        windows, highest = zip(*map(self._inspect, self._prefixes), strict=True)
        size = sum(windows) if self._weights else None
        self._dataset(folder, size, fast=False)
        return {"columns": [], "dropped": 0, "highest_token": max(highest), "size": size}

    def _inspect(self, prefix: str) -> tuple[int, int]:
        """How many windows a corpus holds, and its highest token."""
        try:
            corpus = IndexedDataset(prefix)
        except ValueError as error:
            raise UserError(f"{prefix} is not a Megatron corpus: {error}.") from None
        listed = int(corpus.lengths.sum())
        if len(corpus.flat) != listed:
            raise UserError(f"{prefix}.bin has {len(corpus.flat):,} tokens, and its .idx lists {listed:,}.")
        if listed < self._length:
            raise UserError(
                f"{prefix} has {listed} tokens, too few for policy.max_total_sequence_length={self._length}."
            )
        return (listed - 1) // (self._length - 1), int(corpus.flat.max())

    def _dataset(self, folder: Path, size: int | None, fast: bool) -> Any:
        config = GPTDatasetConfig(
            random_seed=self._seed % 2**32,
            sequence_length=self._length - 1,  # a window has one more token, for the last label
            blend_per_split=[(self._prefixes, self._weights), None, None],
            path_to_cache=str(folder),
            fast_cache_load=fast,
            # With no masks to reset and no padding, nothing of a tokenizer is used.
            tokenizer=SimpleNamespace(unique_identifiers={}, vocab_size=None, eod=None),
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            create_attention_mask=False,
        )
        return _SingleProcessBuilder(GPTDataset, [size, None, None], lambda: True, config).build()[0]
