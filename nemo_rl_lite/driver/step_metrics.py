"""What a step reports: its metrics, its samples, and where its time went."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from nemo_rl_lite.driver.train_client import PlacedBatch
from nemo_rl_lite.errors import RunError
from nemo_rl_lite.models.architecture import Architecture, Block
from nemo_rl_lite.protocol.batch import Batch
from nemo_rl_lite.protocol.types import Update

FORWARD_AND_BACKWARD = 3
"""The FLOPs of a training pass, in forward passes."""


class StepMetrics:
    """An algorithm fills this in during a step, and the loop logs it."""

    def __init__(self, model: Architecture) -> None:
        self.values: dict[str, float] = {}
        """The metrics, under names such as `train/reward`."""
        self.samples: list[dict[str, Any]] = []
        """The lines for `samples.jsonl`."""
        self._model = model
        self._tokens = 0
        self._flops = 0.0
        self._updates: list[Update] = []
        self._seconds: dict[str, float] = defaultdict(float)
        self._started = time.perf_counter()

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Adds the time within to `time/<phase>`."""
        started = time.perf_counter()
        yield
        self.add_time(phase, time.perf_counter() - started)

    def add_time(self, phase: str, seconds: float) -> None:
        self._seconds[phase] += seconds

    @contextmanager
    def forward_pass(self, batches: Iterable[PlacedBatch]) -> Iterator[None]:
        """Times and counts a pass for log-probs over these batches."""
        with self.timed("logprobs"):
            yield
        for placed in batches:
            self.count_forward(placed.batch)

    def count_forward(self, batch: Batch) -> None:
        self._flops += _forward_flops(self._model, batch)

    def count_tokens(self, batch: Batch) -> None:
        """Takes the step's samples for `train/tokens` and, with their prompts, for `perf/tokens_per_second`."""
        self._tokens += int(batch.lengths.sum())
        self.values["train/tokens"] = self.values.get("train/tokens", 0) + int(batch.trained_lengths.sum())

    def add_update(self, update: Update, batch: Batch) -> None:
        """Takes the result of `Policy.train_step`, and the samples that it trained on."""
        self._updates.append(update)
        self._flops += FORWARD_AND_BACKWARD * _forward_flops(self._model, batch)

    def close(self, peak_flops: float) -> None:
        """Adds the means over the updates, and the times."""
        self._summarise_updates()
        seconds = time.perf_counter() - self._started
        phases = {**self._seconds, "overhead": seconds - sum(self._seconds.values()), "step": seconds}
        self.values |= {f"time/{phase}": value for phase, value in phases.items()}
        self.values["perf/tokens_per_second"] = self._tokens / seconds
        self.values["perf/mfu"] = self._flops / seconds / peak_flops

    def _summarise_updates(self) -> None:
        updates = self._updates
        if not updates:
            raise RunError("The algorithm's step made no update, or did not pass it to metrics.add_update.")
        # An update with a gradient that is not finite was skipped.
        applied = [update for update in updates if math.isfinite(update.grad_norm)]
        counted = applied or updates
        for name in updates[0].metrics:
            self.values[f"train/{name}"] = fmean(update.metrics[name] for update in counted)
        self.values["train/grad_norm"] = fmean(update.grad_norm for update in counted)
        if updates[0].expert_imbalance:
            self.values["train/expert_imbalance"] = fmean(update.expert_imbalance for update in updates)
        self.values["train/skipped_updates"] = len(updates) - len(applied)
        self.values["perf/peak_memory_gib"] = updates[-1].peak_memory / 2**30
        self._seconds["optimizer"] = sum(update.optimizer_seconds for update in updates)
        self._seconds["training"] = max(0.0, self._seconds["training"] - self._seconds["optimizer"])


def _forward_flops(model: Architecture, batch: Batch) -> float:
    """Counts only the work that is needed: a group's prompt once, and logits for trained tokens alone."""
    tokens = 0
    attended_pairs = 0
    seen_groups = set()
    for length, prompt_length, group in batch.shapes:
        start = prompt_length - 1 if group in seen_groups else 0
        tokens += length - 1 - start
        attended_pairs += (length**2 - start**2) // 2
        if group is not None:
            seen_groups.add(group)
    matrices = tokens * model.active_parameters
    attention = len(model.layers_with(Block.ATTENTION)) * 2 * attended_pairs * model.heads * model.head_size
    recurrence = tokens * len(model.recurrent.layers) * model.recurrent.multiply_adds if model.recurrent else 0
    head = int(batch.trained_lengths.sum()) * model.head_rows * model.hidden_size
    return 2.0 * (matrices + attention + recurrence + head)
