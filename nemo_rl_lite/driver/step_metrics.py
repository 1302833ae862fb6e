"""What a step reports."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.protocol.types import Sample, Update

FORWARD, FORWARD_AND_BACKWARD = 1, 3


@dataclass
class StepMetrics:
    metrics: dict[str, float] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    """Lines for `samples.jsonl`."""
    tokens: int = 0
    """In the step's rows, prompts included."""
    _seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    _passes: list[tuple[Sequence[Sample], int]] = field(default_factory=list)
    _started: float = field(default_factory=time.perf_counter)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[phase] += time.perf_counter() - started

    def count_pass(self, samples: Sequence[Sample], cost: int) -> None:
        self._passes.append((samples, cost))

    def add_updates(self, updates: Sequence[Update]) -> None:
        """Figures are means over the updates that were made. One with a non-finite gradient was not."""
        made = [update for update in updates if math.isfinite(update.grad_norm)]
        for name in updates[0].figures:
            self.metrics[f"train/{name}"] = fmean(update.figures[name] for update in made or updates)
        self.metrics["train/grad_norm"] = fmean(update.grad_norm for update in made or updates)
        if updates[0].expert_imbalance:
            self.metrics["train/expert_imbalance"] = fmean(update.expert_imbalance for update in updates)
        self.metrics["train/skipped_updates"] = len(updates) - len(made)
        self.metrics["perf/peak_memory_gib"] = updates[-1].peak_memory / 2**30
        self._seconds["optimizer"] = sum(update.optimizer_seconds for update in updates)
        self._seconds["training"] -= self._seconds["optimizer"]

    def close(self, policy: Policy) -> None:
        """Adds where the time went."""
        flops = sum(cost * _forward_flops(policy, samples) for samples, cost in self._passes)
        seconds = time.perf_counter() - self._started
        phases = {**self._seconds, "overhead": seconds - sum(self._seconds.values()), "step": seconds}
        self.metrics |= {f"time/{phase}": value for phase, value in phases.items()}
        self.metrics |= {
            "perf/tokens_per_second": self.tokens / seconds,
            "perf/mfu": flops / seconds / policy.peak_flops,
        }


def _forward_flops(policy: Policy, samples: Sequence[Sample]) -> float:
    """Only the work that is needed: a group's prompt once, and logits for trained tokens alone."""
    model, tokens, pairs, seen = policy.plan.model, 0, 0, set()
    for sample in samples:
        start = sample.prompt_length - 1 if sample.group in seen else 0
        tokens, pairs = tokens + len(sample.tokens) - 1 - start, pairs + (len(sample.tokens) ** 2 - start**2) // 2
        if sample.group is not None:
            seen.add(sample.group)
    layers = tokens * model.active_parameters + model.layers * 2 * pairs * model.heads * model.head_size
    return 2.0 * (layers + sum(sample.trained_tokens for sample in samples) * model.vocab_size * model.hidden_size)
