"""Shares training out among the DP ranks. No result depends on how many there are."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, count
from pathlib import Path

import numpy as np

from nemo_rl_lite.driver.microbatching import assign_for
from nemo_rl_lite.driver.token_checks import check_ids, check_length
from nemo_rl_lite.driver.worker_group import WorkerGroup
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.batch import Batch, Shard
from nemo_rl_lite.protocol.interfaces import TrainCalls
from nemo_rl_lite.protocol.losses import HeadNeeds, Loss
from nemo_rl_lite.protocol.types import SamplingParams, Update


@dataclass(eq=False)
class PlacedBatch:
    """A batch that is split among the DP ranks and serialised, so that several calls can use it."""

    batch: Batch
    shards: list[Shard]
    """One for each DP rank, from `WorkerGroup.put`."""
    indices: list[list[int]]
    """The samples of each shard, as indices into `batch`."""
    whole_groups: bool
    largest_trained_id: int
    stored: set[str] = field(default_factory=set)
    """The names of the log-probs that the workers hold for it."""


class TrainClient:
    """The driver's side of training, of log-probs and of the weights."""

    def __init__(self, plan: Plan, workers: WorkerGroup) -> None:
        self.plan = plan
        self.workers = workers
        self.updates = 0
        """The calls of `train_step` that have returned."""
        self.steps_done = 0
        """In a run, which sets it. It is the version under which the samplers get the weights."""
        self._loads = 0
        self._keys = count()
        self._dp_ranks = [plan.layout.ranks_of_dp(dp_rank) for dp_rank in range(plan.layout.dp)]

    @property
    def changes(self) -> int:
        """How often the weights have changed."""
        return self.updates + self._loads

    def place(self, batch: Batch, whole_groups: bool) -> PlacedBatch:
        plan = self.plan
        if not len(batch):
            raise ValueError("A batch needs at least one sample.")
        check_length(plan, int(batch.lengths.max()))
        key = next(self._keys)
        placed = PlacedBatch(batch, [], [], whole_groups, largest_trained_id=0)
        for microbatches in assign_for(plan, batch.shapes, whole_groups):
            indices = list(chain.from_iterable(microbatches))
            part = batch.select(indices).compact()
            check_ids(plan, part.tokens)
            placed.largest_trained_id = max(placed.largest_trained_id, int((part.tokens * part.mask).max(initial=0)))
            placed.shards.append(self.workers.put(Shard(key, part, [len(members) for members in microbatches])))
            placed.indices.append(indices)
        return placed

    def logprobs(self, placed: PlacedBatch, sampling: SamplingParams, reference: bool) -> list[np.ndarray]:
        """Returns an array for each sample, with 0 where a token is not trained."""
        self._check_pass(placed, sampling, reference)
        futures = [
            self.workers.submit(ranks, TrainCalls.logprobs, shard, sampling, reference)
            for ranks, shard in zip(self._dp_ranks, placed.shards, strict=True)
        ]
        return _by_sample(placed, [logprobs for logprobs in self.workers.wait_all(futures) if logprobs is not None])

    def top_logprobs(
        self, placed: PlacedBatch, sampling: SamplingParams, count: int
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Returns in the same way the likeliest ids in each token's place, as [tokens, count], and their log-probs."""
        self._check_pass(placed, sampling, reference=False)
        futures = [
            self.workers.submit(ranks, TrainCalls.top_logprobs, shard, sampling, count)
            for ranks, shard in zip(self._dp_ranks, placed.shards, strict=True)
        ]
        ids, logprobs = zip(*filter(None, self.workers.wait_all(futures)), strict=True)
        return _by_sample(placed, ids), _by_sample(placed, logprobs)

    def store_logprobs(
        self, batches: Sequence[PlacedBatch], name: str, sampling: SamplingParams, reference: bool
    ) -> None:
        for placed in batches:
            self._check_pass(placed, sampling, reference)
        futures = []
        for dp_rank, ranks in enumerate(self._dp_ranks):
            shards = [placed.shards[dp_rank] for placed in batches]
            futures.append(self.workers.submit(ranks, TrainCalls.store_logprobs, name, sampling, reference, *shards))
        self.workers.wait_all(futures)
        for placed in batches:
            placed.stored.add(name)

    def train_step(
        self, placed: PlacedBatch, loss: Loss, learning_rate: float, sampling: SamplingParams, denominator: float | None
    ) -> Update:
        tokens = self._check_loss(placed, loss, sampling)
        denominator = denominator or tokens
        loss = self.workers.put(loss)
        stored = sorted(placed.stored)
        futures = [
            self.workers.submit(ranks, TrainCalls.train_step, shard, stored, sampling, loss, denominator, learning_rate)
            for ranks, shard in zip(self._dp_ranks, placed.shards, strict=True)
        ]
        updates = self.workers.wait_all(futures)
        self.updates += 1
        means = _means([update.metrics for update in updates], denominator, tokens)
        return replace(updates[0], figures=means, optimizer_seconds=max(update.optimizer_seconds for update in updates))

    def evaluate(
        self, placed: PlacedBatch, loss: Loss, sampling: SamplingParams, denominator: float | None
    ) -> dict[str, float]:
        tokens = self._check_loss(placed, loss, sampling)
        loss = self.workers.put(loss)
        futures = [
            self.workers.submit(ranks, TrainCalls.evaluate, shard, sorted(placed.stored), sampling, loss)
            for ranks, shard in zip(self._dp_ranks, placed.shards, strict=True)
        ]
        return _means(self.workers.wait_all(futures), denominator or tokens, tokens)

    def export_weights(self, folder: Path, base_model: str) -> None:
        self.workers.call_all(TrainCalls.export_weights, folder, base_model)

    def start_saving(self, tmp_dir: Path, final_dir: Path) -> None:
        """Adds weights and optimizer to `tmp_dir` while training goes on, and then renames it to `final_dir`."""
        self.workers.call_all(TrainCalls.start_saving, tmp_dir, final_dir)

    def is_saved(self, wait: bool) -> bool:
        return all(self.workers.call_all(TrainCalls.is_saved, wait))

    def load(self, folder: Path) -> None:
        self.workers.call_all(TrainCalls.load, folder)
        self._loads += 1

    def checksums(self, folder: Path, files: list[Path]) -> dict[str, int]:
        """Returns the files' checksums by their names within `folder`. The ranks share the reading."""
        size = self.workers.size
        by_size = sorted(files, key=lambda file: file.stat().st_size)
        futures = [self.workers.submit([rank], TrainCalls.checksums, by_size[rank::size]) for rank in range(size)]
        results = self.workers.wait_all(futures)
        return {str(file.relative_to(folder)): value for result in results for file, value in result.items()}

    @cached_property
    def peak_flops(self) -> float:
        """Of all workers. A sampler's device is taken to be like a trainer's."""
        return sum(self.workers.call_all(TrainCalls.peak_flops)) * self.plan.total_workers / self.workers.size

    @contextmanager
    def profiled(self, file: Path) -> Iterator[None]:
        """Writes a trace of the first rank."""
        file.parent.mkdir(exist_ok=True)
        self.workers.wait_all([self.workers.submit([0], TrainCalls.start_profile)])
        yield
        self.workers.wait_all([self.workers.submit([0], TrainCalls.stop_profile, file)])

    def _check_loss(self, placed: PlacedBatch, loss: Loss, sampling: SamplingParams) -> int:
        """Returns the number of trained tokens."""
        tokens = int(placed.batch.trained_lengths.sum())
        if not tokens:
            raise ValueError("These samples have no trained token.")
        self._check_pass(placed, sampling, reference=False)
        needs = HeadNeeds.of(loss)
        if self.plan.model.score_head and (needs.candidates or needs.entropy):
            raise ValueError("A model with a score head has no distribution over tokens for this loss to read.")
        _check_candidates(needs, placed.batch, sampling)
        return tokens

    def _check_pass(self, placed: PlacedBatch, sampling: SamplingParams, reference: bool) -> None:
        if reference and not (self.plan.keeps_reference or self.plan.uses_lora):
            raise ValueError("No reference model is kept: loss_fn.reference_policy_kl_penalty is 0.")
        if placed.largest_trained_id >= sampling.vocab_size:
            raise ValueError(f"A trained token's id is not below {sampling.vocab_size}.")


def _by_sample(placed: PlacedBatch, by_shard: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Takes each shard's results for its trained tokens, and returns each sample's for all its tokens."""
    samples = placed.batch.to_samples()
    aligned = [np.zeros((sample.length, *by_shard[0].shape[1:]), by_shard[0].dtype) for sample in samples]
    for indices, results in zip(placed.indices, by_shard, strict=True):
        ends = placed.batch.trained_lengths[indices].cumsum()
        for index, part in zip(indices, np.split(results, ends), strict=False):
            aligned[index][samples[index].mask] = part
    return aligned


def _means(sums_by_dp_rank: Sequence[Mapping[str, float]], denominator: float, tokens: int) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for sums in sums_by_dp_rank:
        totals.update(sums)
    return {name: total / (denominator if name == "loss" else tokens) for name, total in totals.items()}


def _check_candidates(needs: HeadNeeds, batch: Batch, sampling: SamplingParams) -> None:
    if needs.candidates is None:
        return
    ids = batch.token_values.get(needs.candidates)
    if ids is None or ids.ndim != 2:
        raise ValueError(f"The loss's candidates, {needs.candidates}, must be a value of the shape [tokens, k].")
    trained = ids[batch.mask]
    if not ((trained >= 0) & (trained < sampling.vocab_size) & (trained % 1 == 0)).all():
        raise ValueError(f"{needs.candidates} must hold token ids from 0 to {sampling.vocab_size - 1}.")
    if sampling.truncated:
        raise ValueError("With top_k or top_p a candidate may have no probability. Pass a distribution without them.")
