"""On-policy distillation (Agarwal et al., 2023): the student samples, and learns the teacher's view of each token."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import TYPE_CHECKING

from nemo_rl_lite.algorithms.base import RolloutAlgorithm, RolloutConfig
from nemo_rl_lite.algorithms.kl_loss import TEACHER_IDS, TEACHER_LOGPROBS, KlConfig, SampledKlLoss, TopKKlLoss
from nemo_rl_lite.algorithms.loss_fn import SharedLossFnConfig, keys_of_others
from nemo_rl_lite.config.scorer import TEACHER, ScorerConfig
from nemo_rl_lite.config.section import Count, CountOrZero
from nemo_rl_lite.errors import ConfigIssue
from nemo_rl_lite.protocol.batch import Batch
from nemo_rl_lite.protocol.losses import Loss
from nemo_rl_lite.protocol.types import SamplingParams

if TYPE_CHECKING:
    from nemo_rl_lite.config.settings import Settings
    from nemo_rl_lite.driver.step_metrics import StepMetrics

TOP_K = "distillation.topk_logits_k"


class DistillationConfig(RolloutConfig):
    """The settings under `distillation`."""

    num_generations_per_prompt: Count = 1
    """Samples for each prompt."""
    topk_logits_k: CountOrZero | None = 64
    """Take the KL over this many of the teacher's likeliest tokens. 0 or `null`: estimate it from the sampled token."""


class Distillation(RolloutAlgorithm[DistillationConfig]):
    """Minimises the KL divergence from a teacher, at every token of the student's own samples."""

    name = "distillation"
    config_class = DistillationConfig
    other_sections = {"loss_fn": SharedLossFnConfig, TEACHER: ScorerConfig}
    learns_from_rewards = False

    @classmethod
    def check_settings(cls, settings: Settings) -> Iterator[ConfigIssue]:
        top_k = settings.at(TOP_K)
        if top_k == 1 and not settings.at("loss_fn.zero_outside_topk"):
            rule = "Over one token the KL is always 0, so nothing is learnt."
            yield ConfigIssue(TOP_K, 1, rule, f"{TOP_K}=64, or {TOP_K}=0 for the sampled token")
        generation = settings.policy.generation
        if not top_k and (generation.top_k or generation.top_p < 1):
            rule = "An estimate from the sampled token needs samples of the whole distribution."
            fix = f"policy.generation.top_k=null policy.generation.top_p=1, or {TOP_K}=64"
            yield ConfigIssue(TOP_K, top_k, rule, fix)

    @classmethod
    def check_vocabulary(cls, settings: Settings, tokens: int) -> Iterator[ConfigIssue]:
        top_k = settings.at(TOP_K) or 0
        if top_k > tokens:
            yield ConfigIssue(TOP_K, top_k, f"The student samples from only {tokens:,} tokens.", f"{TOP_K}={tokens}")

    @classmethod
    def unused_settings(cls, settings: Settings) -> dict[str, str]:
        unused = keys_of_others(KlConfig, cls.name)
        kl_type = settings.at("loss_fn.kl_type")
        if kl_type != "mixed":
            unused["loss_fn.mixed_kl_weight"] = f"kl_type={kl_type}"
        if not settings.at(TOP_K):
            unused["loss_fn.zero_outside_topk"] = "topk_logits_k=0"
        return unused

    def step(self, step: int, learning_rate: float, metrics: StepMetrics) -> None:
        rollouts = self.rollouts.sample(step, metrics)
        self.rollouts.log([rollouts], metrics)
        metrics.count_tokens(rollouts.batch)
        for minibatch in self._minibatches(rollouts.batch):
            with metrics.timed("teacher"):
                taught = self._with_teacher(minibatch)
            with metrics.timed("training"):
                update = self.policy.train_step(taught, self._loss, learning_rate, self._distribution)
            metrics.add_update(update, minibatch)

    def validate(self, step: int, rows: Sequence[int], metrics: StepMetrics) -> None:
        batch = self.rollouts.validate(step, rows, metrics).batch
        sums: Counter[str] = Counter()
        for minibatch in self._minibatches(batch):
            means = self.policy.evaluate(self._with_teacher(minibatch), self._loss, self._distribution)
            sums.update({name: mean * int(minibatch.trained_lengths.sum()) for name, mean in means.items()})
        metrics.values |= {f"val/{name}": total / int(batch.trained_lengths.sum()) for name, total in sums.items()}

    @property
    def _loss(self) -> Loss:
        config: KlConfig = self.policy.plan.settings.at("loss_fn")
        return TopKKlLoss(config) if self.config.topk_logits_k else SampledKlLoss(config)

    @property
    def _distribution(self) -> SamplingParams:
        """That of both models: over the tokens that the student can sample, at its temperature."""
        return replace(self.policy.sampling_distribution, top_k=None, top_p=1.0)

    def _minibatches(self, batch: Batch) -> Iterator[Batch]:
        for indices in batched(range(len(batch)), self.policy.plan.batch_size):
            yield batch.select(indices).compact()

    def _with_teacher(self, batch: Batch) -> Batch:
        teacher = self.policy.scorers[TEACHER]
        top_k = self.config.topk_logits_k
        if top_k:
            ids, logprobs = teacher.top_logprobs(batch, self._distribution, top_k)
            values = {TEACHER_IDS: ids, TEACHER_LOGPROBS: logprobs}
        else:
            values = {TEACHER_LOGPROBS: teacher.logprobs(batch, self._distribution)}
        return replace(batch, token_values={**batch.token_values, **values})


ALGORITHM = Distillation
