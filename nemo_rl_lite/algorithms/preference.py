"""What the algorithms that learn from preference pairs share."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import batched
from typing import TYPE_CHECKING

from nemo_rl_lite.algorithms.base import VALIDATION_CHUNK_ROWS, Algorithm, LoopConfig, RowFormat
from nemo_rl_lite.protocol.losses import Loss

if TYPE_CHECKING:
    from torch import Tensor

    from nemo_rl_lite.data.dataset import Dataset
    from nemo_rl_lite.driver.step_metrics import StepMetrics
    from nemo_rl_lite.driver.train_client import PlacedBatch

REFERENCE_LOGPROBS = "reference_logprobs"
_OF_A_PAIR = "pair/"
"""Marks a metric whose mean is over pairs. The trainer's are over tokens."""


class Pairs:
    """The pairs of one microbatch, for a loss. Each chosen sample comes just before its rejected one."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        self._sample = values["sample"]
        self.lengths = self._sample.bincount().view(-1, 2)
        """The numbers of trained tokens, as [pairs, 2], with the chosen sample's first."""

    def sums(self, per_token: Tensor) -> Tensor:
        """Returns each sample's sum, as [pairs, 2]."""
        return per_token.new_zeros(self.lengths.numel()).index_add(0, self._sample, per_token).view(-1, 2)

    def result(self, losses: Tensor, **metrics: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Takes one number for each pair, and returns what a loss must: a pair's first token carries its numbers."""
        tokens = self.lengths.sum(1)
        starts = tokens.cumsum(0) - tokens

        def per_token(per_pair: Tensor) -> Tensor:
            return losses.new_zeros(len(self._sample)).index_copy(0, starts, per_pair.to(losses.dtype))

        return per_token(losses), {_OF_A_PAIR + name: per_token(value.detach()) for name, value in metrics.items()}


class PreferenceAlgorithm[Config: LoopConfig](Algorithm[Config]):
    """An algorithm that trains on pairs of replies. It is validated by the same loss and metrics."""

    row_format = RowFormat.PREFERENCES

    @property
    @abstractmethod
    def loss(self) -> Loss:
        """It gets whole pairs. With `needs_reference_model` it can read `values["reference_logprobs"]`."""

    def step(self, step: int, learning_rate: float, metrics: StepMetrics) -> None:
        rows = self.loader.next_batch()
        placed = self._place(self.data.train, rows)
        if self.policy.plan.keeps_reference:
            with metrics.forward_pass([placed]):
                self.policy.store_logprobs([placed], REFERENCE_LOGPROBS, reference=True)
        with metrics.timed("training"):
            update = self.policy.train_step(placed, self.loss, learning_rate, denominator=len(rows))
        metrics.add_update(replace(update, figures=_over_pairs(update.metrics, placed)), placed.batch)
        metrics.count_tokens(placed.batch)

    def validate(self, step: int, rows: Sequence[int], metrics: StepMetrics) -> None:
        validation = self.data.validation
        assert validation
        by_source = defaultdict(list)
        for row in rows:
            by_source[validation.source(row)].append(row)
        totals: Counter[str] = Counter()
        for source, its_rows in by_source.items():
            sums = self._sums(validation, its_rows)
            totals.update(sums)
            if validation.is_mix:
                for name in {"loss", "accuracy"}.intersection(sums):
                    metrics.values[f"val/sources/{source}/{name}"] = sums[name] / len(its_rows)
        metrics.values |= {f"val/{name}": total / len(rows) for name, total in totals.items()}

    def _sums(self, dataset: Dataset, rows: Sequence[int]) -> Counter[str]:
        sums: Counter[str] = Counter()
        for chunk in batched(rows, VALIDATION_CHUNK_ROWS):
            placed = self._place(dataset, chunk)
            if self.policy.plan.keeps_reference:
                self.policy.store_logprobs([placed], REFERENCE_LOGPROBS, reference=True)
            means = _over_pairs(self.policy.evaluate(placed, self.loss, denominator=len(chunk)), placed)
            sums.update({name: mean * len(chunk) for name, mean in means.items()})
        return sums

    def _place(self, dataset: Dataset, rows: Sequence[int]) -> PlacedBatch:
        samples = [sample for group, row in enumerate(rows) for sample in dataset.pair(row, group)]
        return self.policy.place(samples, whole_groups=True)


def _over_pairs(metrics: Mapping[str, float], placed: PlacedBatch) -> dict[str, float]:
    tokens_per_pair = 2 * float(placed.batch.trained_lengths.mean())
    return {
        name.removeprefix(_OF_A_PAIR): round(mean * tokens_per_pair, 12) if name.startswith(_OF_A_PAIR) else mean
        for name, mean in metrics.items()
    }
