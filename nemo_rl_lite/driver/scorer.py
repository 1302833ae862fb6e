"""The driver's handle on a teacher or a reward model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nemo_rl_lite.driver.train_client import PlacedBatch, TrainClient
from nemo_rl_lite.driver.worker_group import WorkerGroup
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.batch import Batch
from nemo_rl_lite.protocol.types import Sample, SamplingParams


class Scorer:
    """A model that is not trained. For a batch it returns token columns, with 0 where a token is not trained."""

    def __init__(self, plan: Plan, workers: WorkerGroup) -> None:
        self.plan = plan
        self._client = TrainClient(plan, workers)

    def logprobs(self, batch: Batch, distribution: SamplingParams) -> np.ndarray:
        """The column fits `batch.compact()`."""
        return np.concatenate(self._client.logprobs(self._place(batch), distribution, reference=False))

    def top_logprobs(self, batch: Batch, distribution: SamplingParams, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the likeliest ids in each token's place, and their log-probs, both as [tokens, count]."""
        ids, logprobs = self._client.top_logprobs(self._place(batch), distribution, count)
        return np.concatenate(ids), np.concatenate(logprobs)

    def scores(self, samples: Sequence[Sample]) -> list[float]:
        """Takes samples from `Sample.to_score`, for a model with a score head."""
        placed = self._client.place(Batch.from_samples(samples), whole_groups=False)
        results = self._client.logprobs(placed, SamplingParams(self.plan.model.vocab_size), reference=False)
        return [float(result[-1]) for result in results]

    def _place(self, batch: Batch) -> PlacedBatch:
        """The values are for the policy's loss, and the routing is of the policy's experts."""
        bare = replace(batch, token_values={}, sample_values={}, routings=[None] * len(batch))
        return self._client.place(bare, whole_groups=False)
