"""Supervised fine-tuning."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched

from nemo_rl_lite.data.prepare import PreparedData
from nemo_rl_lite.driver.dataloader import DataLoader
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.driver.step_metrics import FORWARD_AND_BACKWARD, StepMetrics
from nemo_rl_lite.protocol.losses import LikelihoodBySource, NegativeLogLikelihood
from nemo_rl_lite.protocol.types import Sample, Update

VALIDATION_ROWS = 1024
"""Held in memory at once."""


class Sft:
    def __init__(self, policy: Policy, data: PreparedData, batches: DataLoader) -> None:
        self.policy, self.data, self.batches = policy, data, batches

    def step(self, step: int, learning_rate: float, outcome: StepMetrics) -> None:
        rows, train = self.batches.take(), self.data.train
        samples = [train.sample(row) for row in rows]
        if train.is_mix:
            update = self._update_by_source(samples, [train.source(row) for row in rows], learning_rate, outcome)
        else:
            with outcome.timed("training"):
                update = self.policy.train_step(samples, NegativeLogLikelihood(), learning_rate)
        outcome.add_updates([update])
        outcome.count_pass(samples, FORWARD_AND_BACKWARD)
        outcome.tokens = sum(len(sample.tokens) for sample in samples)
        outcome.metrics["train/tokens"] = sum(sample.trained_tokens for sample in samples)

    def validate(self, step: int, rows: Sequence[int], outcome: StepMetrics) -> None:
        validation = self.data.validation
        assert validation
        losses: dict[str, float] = defaultdict(float)
        tokens: Counter[str] = Counter()
        for chunk in batched(rows, VALIDATION_ROWS):
            samples = [validation.sample(row) for row in chunk]
            for row, sample, logprobs in zip(chunk, samples, self.policy.logprobs(samples), strict=True):
                losses[source := validation.source(row)] -= float(logprobs.sum(dtype=float))
                tokens[source] += sample.trained_tokens
        outcome.metrics["val/loss"] = sum(losses.values()) / tokens.total()
        if validation.is_mix:
            outcome.metrics |= {f"val/sources/{name}/loss": losses[name] / tokens[name] for name in losses}

    def _update_by_source(
        self, samples: list[Sample], sources: list[str], learning_rate: float, outcome: StepMetrics
    ) -> Update:
        tokens: Counter[str] = Counter()
        for sample, source in zip(samples, sources, strict=True):
            tokens[source] += sample.trained_tokens
        names = tuple(tokens)
        samples = [one.with_values(source=names.index(source)) for one, source in zip(samples, sources, strict=True)]
        with outcome.timed("training"):
            update = self.policy.train_step(samples, LikelihoodBySource(len(names)), learning_rate)
        figures = dict(update.figures)
        for number, name in enumerate(names):
            figures[f"sources/{name}/loss"] = figures.pop(f"source_{number}") * tokens.total() / tokens[name]
            figures[f"sources/{name}/tokens"] = tokens[name]
        return replace(update, figures=figures)
