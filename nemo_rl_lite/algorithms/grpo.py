"""GRPO and its variants: sample, score, take group advantages, update."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched

import numpy as np

from nemo_rl_lite.algorithms.advantages import group_advantages, has_signal, overlong_penalty
from nemo_rl_lite.data.prepare import PreparedData
from nemo_rl_lite.driver.dataloader import DataLoader
from nemo_rl_lite.driver.rollout.metrics import rollout_metrics, sample_lines
from nemo_rl_lite.driver.rollout.runner import Episode, RolloutRunner, Rollouts
from nemo_rl_lite.driver.rollout.signal_watch import SignalWatch
from nemo_rl_lite.driver.step_metrics import FORWARD, FORWARD_AND_BACKWARD, StepMetrics
from nemo_rl_lite.driver.tracking.console import warn
from nemo_rl_lite.errors import RunError
from nemo_rl_lite.protocol.losses import PolicyLoss, loss_weights
from nemo_rl_lite.protocol.types import Sample, Update

TRAINING, VALIDATION = 0, 1
"""Streams of seeds. Validation's is the same each time, so that its curve shows the model's change alone."""


class Grpo:
    def __init__(self, runner: RolloutRunner, data: PreparedData, batches: DataLoader) -> None:
        self.runner, self.policy, self.data, self.batches = runner, runner.policy, data, batches
        self.settings = settings = self.policy.plan.settings
        correction = {"use_importance_sampling_correction": settings.corrects_for_sampler}
        self.loss = PolicyLoss(settings.loss_fn.model_copy(update=correction))
        self._signal = SignalWatch(warn)

    def step(self, step: int, learning_rate: float, outcome: StepMetrics) -> None:
        grpo, plan = self.settings.grpo, self.policy.plan
        first_batch, groups, rewards = self._gather(step, outcome)
        advantages = group_advantages(
            rewards, normalize=grpo.normalize_rewards, leave_one_out=grpo.use_leave_one_out_baseline
        )
        places = {id(group): at for at, group in enumerate(first_batch.groups)}
        of_first_batch = {
            places[id(group)]: row for group, row in zip(groups, advantages, strict=True) if id(group) in places
        }
        outcome.samples = sample_lines(first_batch, self.settings.logger.num_samples_per_step, "train", of_first_batch)
        samples = [
            episode.as_sample(index).with_values(advantages=advantage)
            for index, group in enumerate(groups)
            for episode, advantage in zip(group, advantages[index], strict=True)
        ]
        outcome.tokens = sum(len(sample.tokens) for sample in samples)
        outcome.metrics["train/tokens"] = sum(sample.trained_tokens for sample in samples)
        if plan.keeps_reference:
            samples = self._with_logprobs(samples, "reference_logprobs", outcome)
        if grpo.num_iterations > 1 or len(samples) > plan.batch_size:
            samples = self._with_logprobs(samples, "old_logprobs", outcome)
        minibatches = list(batched(samples, plan.batch_size)) * grpo.num_iterations
        outcome.add_updates([self._update(minibatch, learning_rate, outcome) for minibatch in minibatches])

    def validate(self, step: int, rows: Sequence[int], outcome: StepMetrics) -> None:
        assert self.data.validation
        prompts = [self.data.validation.prompt(row) for row in rows]
        batch = self.runner.run(prompts, 1, [VALIDATION], self._progress(step), StepMetrics(), "validation")
        outcome.metrics |= rollout_metrics([batch], "val", self.data.validation.is_mix)
        outcome.samples += sample_lines(batch, self.settings.logger.num_samples_per_step, "validation")

    def _gather(self, step: int, outcome: StepMetrics) -> tuple[Rollouts, list[list[Episode]], np.ndarray]:
        """One batch of prompts; or with dynamic sampling, as many as it takes to fill the step with useful groups."""
        grpo = self.settings.grpo
        batches: list[Rollouts] = []
        kept: list[tuple[list[Episode], np.ndarray]] = []
        while not batches or (grpo.use_dynamic_sampling and len(kept) < grpo.num_prompts_per_step):
            if self.batches.is_used_up and (kept or step > 1):
                break
            if self.batches.is_used_up or len(batches) == grpo.dynamic_sampling_max_gen_batches:
                raise RunError(self._why_no_signal(batches, len(kept)))
            progress = self._progress(step - 1)
            prompts = [self.data.train.prompt(row) for row in self.batches.take()]
            key = [TRAINING, self.batches.taken]
            batches.append(batch := self.runner.run(prompts, grpo.num_generations_per_prompt, key, progress, outcome))
            self._signal.see(batch.scores, self.batches.taken, self.batches.ends_with(step))
            for group, scores in zip(batch.groups, batch.scores.total, strict=True):
                if has_signal(scores) or not grpo.use_dynamic_sampling:
                    kept.append((group, scores - self._penalties(group)))
        outcome.metrics |= rollout_metrics(batches, "train", self.data.train.is_mix)
        kept = kept or [(batches[0].groups[0], batches[0].scores.total[0])]  # the data's last rows taught nothing
        groups, rewards = zip(*kept[: grpo.num_prompts_per_step], strict=True)
        return batches[0], list(groups), np.stack(rewards)

    def _penalties(self, group: list[Episode]) -> np.ndarray | float:
        shaping = self.settings.grpo.reward_shaping
        if not shaping.enabled:
            return 0.0
        limit = min(self.runner.max_completion_length, self.policy.plan.max_length - len(group[0].prompt.tokens))
        lengths, buffer = np.array([sum(episode.sampled) for episode in group]), shaping.overlong_buffer_length
        return shaping.overlong_buffer_penalty * overlong_penalty(lengths, limit, buffer or limit / 5)

    def _with_logprobs(self, samples: list[Sample], name: str, outcome: StepMetrics) -> list[Sample]:
        with outcome.timed("logprobs"):
            reference = name == "reference_logprobs"
            # The reference model chooses its own experts.
            asked = [replace(sample, routing=None) for sample in samples] if reference else samples
            logprobs = self.policy.logprobs(asked, self.policy.sampling_distribution, reference)
        outcome.count_pass(samples, FORWARD)
        return [sample.with_values(**{name: values}) for sample, values in zip(samples, logprobs, strict=True)]

    def _update(self, samples: Sequence[Sample], learning_rate: float, outcome: StepMetrics) -> Update:
        lengths = np.array([sample.trained_tokens for sample in samples])
        weights, denominator = loss_weights(self.loss.settings, lengths, self.runner.max_completion_length)
        samples = [sample.with_values(weights=weight) for sample, weight in zip(samples, weights, strict=True)]
        if not self.policy.plan.keeps_reference:  # then no advantage means no loss and no gradient
            samples = [sample for sample in samples if sample.values["advantages"].any()] or samples[:1]
        outcome.count_pass(samples, FORWARD_AND_BACKWARD)
        with outcome.timed("training"):
            distribution = self.policy.sampling_distribution
            return self.policy.train_step(samples, self.loss, learning_rate, distribution, denominator)

    def _progress(self, steps_done: int) -> dict[str, float]:
        return {
            "global_step": steps_done,
            "max_steps": self.batches.steps,
            "epoch": self.batches.taken / self.batches.per_epoch,
        }

    def _why_no_signal(self, batches: list[Rollouts], kept: int) -> str:
        grpo, seen = self.settings.grpo, sum(len(batch.groups) for batch in batches)
        return (
            f"Dynamic sampling gave up after {len(batches)} batches: only {kept} of {seen} groups had unequal rewards, "
            f"and a step needs {grpo.num_prompts_per_step}. The mean reward was "
            f"{rollout_metrics(batches, 'train')['train/reward']:.3g}, so the task may be too hard or too easy. "
            "Raise grpo.dynamic_sampling_max_gen_batches or grpo.num_generations_per_prompt."
        )
