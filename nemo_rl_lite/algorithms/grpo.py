"""GRPO and its variants: sample groups, score them, take advantages within each group, and update."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np

from nemo_rl_lite.algorithms.advantages import group_advantages, has_signal, overlong_penalty, whitened
from nemo_rl_lite.algorithms.base import Lag, RolloutAlgorithm
from nemo_rl_lite.algorithms.grpo_config import GrpoConfig
from nemo_rl_lite.algorithms.loss_fn import SharedLossFnConfig, keys_of_others
from nemo_rl_lite.algorithms.ppo_loss import LossFnConfig, PpoLoss, loss_weights
from nemo_rl_lite.errors import ConfigIssue, RunError
from nemo_rl_lite.protocol.batch import Batch

if TYPE_CHECKING:
    from nemo_rl_lite.config.settings import Settings
    from nemo_rl_lite.driver.rollout.runner import Rollouts
    from nemo_rl_lite.driver.step_metrics import StepMetrics
    from nemo_rl_lite.driver.train_client import PlacedBatch


RANGES = (
    ("grpo.reward_scaling.source_min", "grpo.reward_scaling.source_max"),
    ("grpo.advantage_clip_low", "grpo.advantage_clip_high"),
    ("loss_fn.truncated_importance_sampling_ratio_min", "loss_fn.truncated_importance_sampling_ratio"),
)


@dataclass(frozen=True)
class _Draw:
    """One batch of prompts, with the indices of those of its groups that the step trains on."""

    rollouts: Rollouts
    kept: list[int]


class Grpo(RolloutAlgorithm[GrpoConfig]):
    """Group relative policy optimisation. DAPO, Dr. GRPO, RLOO, GSPO and CISPO are settings of it."""

    name = "grpo"
    config_class = GrpoConfig
    other_sections = {"loss_fn": SharedLossFnConfig}
    may_change_on_resume = ("grpo.dynamic_sampling_max_gen_batches",)

    @classmethod
    def needs_reference_model(cls, settings: Settings) -> bool:
        return _loss_config(settings).reference_policy_kl_penalty > 0

    @classmethod
    def check_settings(cls, settings: Settings) -> Iterator[ConfigIssue]:
        grpo: GrpoConfig = settings.at(cls.name)
        loss = _loss_config(settings)
        if grpo.num_generations_per_prompt == 1:
            key = "grpo.num_generations_per_prompt"
            yield ConfigIssue(key, 1, "A group of one has no advantage, so nothing is learnt.", f"{key}=8")
        yield from loss.issues()
        for lower, upper in RANGES:
            ends = (settings.at(lower), settings.at(upper))
            if None not in ends and ends[0] >= ends[1]:
                yield ConfigIssue(lower, ends[0], f"It must be below {upper}, which is {ends[1]}.", "a lower value")
        if grpo.lag and not settings.samples_apart:
            key = "policy.generation.colocated.enabled"
            fix = f"{key}=false, with the samplers' share in policy.generation.colocated.resources"
            yield ConfigIssue(key, True, "grpo.async_grpo needs samplers on workers of their own.", fix)

    @classmethod
    def unused_settings(cls, settings: Settings) -> dict[str, str]:
        grpo: GrpoConfig = settings.at(cls.name)
        loss = _loss_config(settings)
        unused = keys_of_others(LossFnConfig, cls.name)
        if not grpo.reward_shaping.enabled:
            unused["grpo.reward_shaping"] = "reward_shaping.enabled=false"
        elif grpo.reward_shaping.stop_properly_penalty_coef is not None:
            for key in ("overlong_buffer_length", "overlong_buffer_penalty", "max_response_length"):
                unused[f"grpo.reward_shaping.{key}"] = "stop_properly_penalty_coef, which takes the penalty's place"
        if not grpo.reward_scaling.enabled:
            unused["grpo.reward_scaling"] = "reward_scaling.enabled=false"
        if not grpo.normalize_rewards:
            unused["grpo.use_leave_one_out_std"] = unused["grpo.std_epsilon"] = "normalize_rewards=false"
        if not grpo.use_dynamic_sampling:
            unused["grpo.batch_multiplier"] = "use_dynamic_sampling=false"
            unused["grpo.dynamic_sampling_max_gen_batches"] = "use_dynamic_sampling=false"
        if not grpo.lag:
            unused["grpo.async_grpo"] = "async_grpo.enabled=false"
        elif not grpo.lag.steps:
            unused["grpo.async_grpo.in_flight_weight_updates"] = "max_trajectory_age_steps=0"
        generation = settings.policy.generation
        if generation.top_k is None and generation.top_p == 1:
            unused["loss_fn.untruncated_kl"] = "neither top_k nor top_p"
        return unused | {f"loss_fn.{name}": cause for name, cause in loss.unused().items()}

    def step(self, step: int, learning_rate: float, metrics: StepMetrics) -> None:
        draws = self._sample(step, metrics)
        batch = Batch.concatenate([draw.rollouts.batch_of(draw.kept) for draw in draws])
        rewards = np.concatenate([self._rewards(draw) for draw in draws])
        is_trained = np.ones(len(batch), bool)
        if self.config.overlong_filtering:
            is_trained = ~np.concatenate([draw.rollouts.truncated[draw.kept] for draw in draws]).ravel()
        advantages = self._advantages(rewards, (batch.trained_lengths * is_trained).reshape(rewards.shape))
        first_advantages = dict(zip(draws[0].kept, advantages, strict=False))
        self.rollouts.log([draw.rollouts for draw in draws], metrics, first_advantages)

        metrics.count_tokens(batch)
        self._train(batch.with_values(advantages=advantages.ravel()), is_trained, learning_rate, metrics)

    def _advantages(self, rewards: np.ndarray, trained_tokens: np.ndarray) -> np.ndarray:
        config = self.config
        advantages = group_advantages(
            rewards,
            normalize=config.normalize_rewards,
            leave_one_out=config.use_leave_one_out_baseline,
            leave_one_out_std=config.use_leave_one_out_std,
            epsilon=config.std_epsilon,
        )
        is_scored = ~np.isnan(rewards)
        if config.whiten_advantages:
            advantages = whitened(advantages, trained_tokens * is_scored)
        return np.where(is_scored, np.clip(advantages, config.advantage_clip_low, config.advantage_clip_high), 0)

    def _train(self, batch: Batch, is_trained: np.ndarray, learning_rate: float, metrics: StepMetrics) -> None:
        policy = self.policy
        plan = policy.plan
        sampling = policy.sampling_distribution
        loss = PpoLoss(_loss_config(plan.settings))

        minibatches: list[PlacedBatch] = []
        denominators = []
        for indices in batched(range(len(batch)), plan.batch_size):
            trained = [index for index in indices if is_trained[index]]
            minibatch = batch.select(trained or indices[:1])  # an update needs a sample, if only one without weight
            max_length = self.rollouts.max_completion_length
            weights, denominator = loss_weights(loss.config, minibatch.trained_lengths, max_length)
            minibatch = minibatch.with_values(weights=weights * bool(trained))
            if not plan.keeps_reference:  # without a KL term, no advantage means no loss and no gradient
                useful = np.flatnonzero(minibatch.sample_values["advantages"]).tolist()
                minibatch = minibatch.select(useful or [0])
            minibatches.append(policy.place(minibatch))
            denominators.append(denominator)

        if plan.keeps_reference:
            of_kl = replace(sampling, top_k=None, top_p=1.0) if loss.untruncated else sampling
            with metrics.forward_pass(minibatches):
                policy.store_logprobs(minibatches, "reference_logprobs", of_kl, reference=True)
        if len(minibatches) * self.config.num_iterations > 1:
            with metrics.forward_pass(minibatches):
                policy.store_logprobs(minibatches, "old_logprobs", sampling)

        for _ in range(self.config.num_iterations):
            for placed, denominator in zip(minibatches, denominators, strict=True):
                with metrics.timed("training"):
                    update = policy.train_step(placed, loss, learning_rate, sampling, denominator)
                metrics.add_update(update, placed.batch)

    def _sample(self, step: int, metrics: StepMetrics) -> list[_Draw]:
        """Samples one batch of prompts, or with dynamic sampling as many as fill the step with useful groups."""
        if not self.config.use_dynamic_sampling:
            rollouts = self.rollouts.sample(step, metrics)
            return [_Draw(rollouts, list(range(len(rollouts.groups))))]
        wanted = self.config.num_prompts_per_step
        draws: list[_Draw] = []
        kept = 0
        while kept < wanted:
            if self.loader.is_used_up and (kept or step > 1):
                break
            if self.loader.is_used_up or len(draws) == self.config.dynamic_sampling_max_gen_batches:
                raise RunError(self._why_no_signal(draws, kept))
            rollouts = self.rollouts.sample(step, metrics)
            scaled = self.config.reward_scaling.scaled(rollouts.rewards)
            useful = [index for index, rewards in enumerate(scaled) if has_signal(rewards)]
            draws.append(_Draw(rollouts, useful[: wanted - kept]))
            kept += len(draws[-1].kept)
        if not kept:  # the data's last rows teach nothing, but a step needs a group
            draws[0].kept.append(0)
        return draws

    def _rewards(self, draw: _Draw) -> np.ndarray:
        """Returns the scaled and shaped rewards of the kept groups, as [groups, samples]."""
        rollouts = draw.rollouts
        rewards = self.config.reward_scaling.scaled(rollouts.rewards[draw.kept])
        shaping = self.config.reward_shaping
        if not shaping.enabled:
            return rewards
        for group, group_rewards in zip(draw.kept, rewards, strict=True):
            if self.config.use_dynamic_sampling and not has_signal(group_rewards):
                continue  # it only fills a last step, and must teach nothing
            if shaping.stop_properly_penalty_coef is not None:
                group_rewards[rollouts.truncated[group]] *= shaping.stop_properly_penalty_coef
                continue
            prompt = rollouts.groups[group][0].prompt
            room = min(self.rollouts.max_completion_length, self.policy.plan.max_length - len(prompt.tokens))
            limit = shaping.max_response_length or room
            buffer = shaping.overlong_buffer_length or limit / 5
            penalties = overlong_penalty(rollouts.completion_lengths[group], limit, buffer)
            group_rewards -= shaping.overlong_buffer_penalty * penalties
        return rewards

    def _why_no_signal(self, draws: list[_Draw], kept: int) -> str:
        rewards = np.concatenate([draw.rollouts.rewards for draw in draws])
        mean_reward = np.nan if np.isnan(rewards).all() else np.nanmean(rewards)
        return (
            f"Dynamic sampling gave up after {len(draws)} batches: only {kept} of {len(rewards)} groups had unequal "
            f"rewards, and a step needs {self.config.num_prompts_per_step}. The mean reward was {mean_reward:.3g}, "
            "so the task may be too hard or too easy. "
            "Raise grpo.dynamic_sampling_max_gen_batches or grpo.num_generations_per_prompt."
        )


def _loss_config(settings: Settings) -> LossFnConfig:
    """Returns `loss_fn`, in which the correction for the sampler is on by default with FP8 or a lag."""
    config: LossFnConfig = settings.at("loss_fn")
    if config.use_importance_sampling_correction is not None:
        return config
    lag: Lag | None = settings.at(Grpo.name).lag
    sampler_differs = settings.policy.megatron_cfg.fp8_cfg.enabled or bool(lag and lag.steps)
    return config.model_copy(update={"use_importance_sampling_correction": sampler_differs})


ALGORITHM = Grpo
