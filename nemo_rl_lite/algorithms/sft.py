"""Supervised fine-tuning."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from nemo_rl_lite.algorithms.base import LoopConfig, SupervisedAlgorithm
from nemo_rl_lite.protocol.batch import Batch
from nemo_rl_lite.protocol.losses import NegativeLogLikelihood
from nemo_rl_lite.protocol.types import Update

if TYPE_CHECKING:
    from torch import Tensor

    from nemo_rl_lite.driver.step_metrics import StepMetrics


@dataclass(frozen=True)
class LikelihoodBySource:
    """The negative log-likelihood, with each source's part of it as a metric. Reads `source`, which counts from 0."""

    sources: int
    tokenwise = True

    def __call__(self, logprobs: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        losses = -logprobs
        metrics = {f"source_{index}": losses.detach() * (values["source"] == index) for index in range(self.sources)}
        return losses, metrics


class Sft(SupervisedAlgorithm[LoopConfig]):
    """Minimises the negative log-likelihood of the rows' trained tokens."""

    name = "sft"
    config_class = LoopConfig

    def step(self, step: int, learning_rate: float, metrics: StepMetrics) -> None:
        train = self.data.train
        rows = self.loader.next_batch()
        batch = Batch.from_samples([train.sample(row) for row in rows])
        with metrics.timed("training"):
            if train.is_mix:
                update = self._update_by_source(batch, [train.source(row) for row in rows], learning_rate)
            else:
                update = self.policy.train_step(batch, NegativeLogLikelihood(), learning_rate)
        metrics.add_update(update, batch)
        metrics.count_tokens(batch)

    def _update_by_source(self, batch: Batch, sources: list[str], learning_rate: float) -> Update:
        tokens: Counter[str] = Counter()
        for source, count in zip(sources, batch.trained_lengths.tolist(), strict=True):
            tokens[source] += count
        names = list(tokens)
        batch = batch.with_values(source=[names.index(source) for source in sources])
        update = self.policy.train_step(batch, LikelihoodBySource(len(names)), learning_rate)
        metrics = dict(update.metrics)
        for index, name in enumerate(names):
            metrics[f"sources/{name}/loss"] = metrics.pop(f"source_{index}") * tokens.total() / tokens[name]
            metrics[f"sources/{name}/tokens"] = tokens[name]
        return replace(update, figures=metrics)


ALGORITHM = Sft
