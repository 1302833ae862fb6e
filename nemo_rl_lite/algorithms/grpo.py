"""GRPO and its variants: sample groups, score them, take advantages within each group, and update."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from nemo_rl_lite.algorithms.advantages import group_advantages, has_signal, overlong_penalty
from nemo_rl_lite.algorithms.base import Lag, RolloutAlgorithm, RolloutConfig
from nemo_rl_lite.algorithms.loss_fn import SharedLossFnConfig, keys_of_others
from nemo_rl_lite.algorithms.ppo_loss import LossFnConfig, PpoLoss, loss_weights
from nemo_rl_lite.config.section import Count, Positive, Section
from nemo_rl_lite.errors import ConfigIssue, RunError
from nemo_rl_lite.protocol.batch import Batch

if TYPE_CHECKING:
    from nemo_rl_lite.config.settings import Settings
    from nemo_rl_lite.driver.rollout.runner import Rollouts
    from nemo_rl_lite.driver.step_metrics import StepMetrics
    from nemo_rl_lite.driver.train_client import PlacedBatch


class RewardShapingConfig(Section):
    """A penalty for overlong completions."""

    enabled: bool = False
    """Lower the reward of completions that come near `max_new_tokens`, as DAPO does."""
    overlong_buffer_length: Count | None = None
    """The penalty rises from 0 over this many last tokens. Unset: a fifth of the longest completion."""
    overlong_buffer_penalty: Positive = 1.0
    """The penalty at the limit."""


class AsyncConfig(Section):
    """Sampling that overlaps with training."""

    enabled: bool = False
    """Sample the next steps' batches while this one trains. Needs `policy.generation.colocated.enabled=false`."""
    max_trajectory_age_steps: Annotated[int, Field(ge=0, le=100)] = 1
    """The most steps between the weights that sample a token and those that train on it."""
    in_flight_weight_updates: bool = False
    """Episodes that are under way go on under new weights, which is faster and not reproducible. If false, the lag is
    fixed: each batch is sampled by the weights of `max_trajectory_age_steps` before."""


class GrpoConfig(RolloutConfig):
    """The settings under `grpo`."""

    normalize_rewards: bool = True
    """Divide advantages by the standard deviation of the group's rewards."""
    use_leave_one_out_baseline: bool = False
    """Compare a sample with the mean of the rest of its group, not of the whole group."""
    use_dynamic_sampling: bool = False
    """Replace groups whose rewards are all equal."""
    dynamic_sampling_max_gen_batches: Count = 10
    """End the run if this many batches of prompts do not fill one step."""
    reward_shaping: RewardShapingConfig = RewardShapingConfig()
    num_iterations: Count = 1
    """Passes over a step's samples, each in updates of `policy.train_global_batch_size`."""
    async_grpo: AsyncConfig = AsyncConfig()

    @property
    def batches_vary(self) -> bool:
        return self.use_dynamic_sampling

    @property
    def lag(self) -> Lag | None:
        config = self.async_grpo
        return Lag(config.max_trajectory_age_steps, config.in_flight_weight_updates) if config.enabled else None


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
        if loss.normalize_by_max_length and not loss.token_level_loss:
            key = "loss_fn.token_level_loss"
            yield ConfigIssue(key, False, "loss_fn.normalize_by_max_length needs it.", f"{key}=true")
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
        if not grpo.use_dynamic_sampling:
            unused["grpo.dynamic_sampling_max_gen_batches"] = "use_dynamic_sampling=false"
        if not grpo.lag:
            unused["grpo.async_grpo"] = "async_grpo.enabled=false"
        elif not grpo.lag.steps:
            unused["grpo.async_grpo.in_flight_weight_updates"] = "max_trajectory_age_steps=0"
        if not loss.reference_policy_kl_penalty:
            unused["loss_fn.use_on_policy_kl_approximation"] = "reference_policy_kl_penalty=0"
        if loss.use_cispo:
            unused["loss_fn.ratio_clip_min"] = "use_cispo=true"
        if not loss.use_importance_sampling_correction:
            unused["loss_fn.truncated_importance_sampling_ratio"] = "use_importance_sampling_correction=false"
        return unused

    def step(self, step: int, learning_rate: float, metrics: StepMetrics) -> None:
        draws = self._sample(step, metrics)
        rewards = np.concatenate([self._rewards(draw) for draw in draws])
        advantages = group_advantages(
            rewards, normalize=self.config.normalize_rewards, leave_one_out=self.config.use_leave_one_out_baseline
        )
        first_advantages = dict(zip(draws[0].kept, advantages, strict=False))
        self.rollouts.log([draw.rollouts for draw in draws], metrics, first_advantages)

        batch = Batch.concatenate([draw.rollouts.batch_of(draw.kept) for draw in draws])
        metrics.count_tokens(batch)
        self._train(batch.with_values(advantages=advantages.ravel()), learning_rate, metrics)

    def _train(self, batch: Batch, learning_rate: float, metrics: StepMetrics) -> None:
        policy = self.policy
        plan = policy.plan
        sampling = policy.sampling_distribution
        loss = PpoLoss(_loss_config(plan.settings))

        minibatches: list[PlacedBatch] = []
        denominators = []
        for indices in batched(range(len(batch)), plan.batch_size):
            minibatch = batch.select(indices)
            max_length = self.rollouts.max_completion_length
            weights, denominator = loss_weights(loss.config, minibatch.trained_lengths, max_length)
            minibatch = minibatch.with_values(weights=weights)
            if not plan.keeps_reference:  # without a KL term, no advantage means no loss and no gradient
                useful = np.flatnonzero(minibatch.sample_values["advantages"]).tolist()
                minibatch = minibatch.select(useful or [0])
            minibatches.append(policy.place(minibatch))
            denominators.append(denominator)

        if plan.keeps_reference:
            with metrics.forward_pass(minibatches):
                policy.store_logprobs(minibatches, "reference_logprobs", sampling, reference=True)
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
            useful = [index for index, rewards in enumerate(rollouts.rewards) if has_signal(rewards)]
            draws.append(_Draw(rollouts, useful[: wanted - kept]))
            kept += len(draws[-1].kept)
        if not kept:  # the data's last rows teach nothing, but a step needs a group
            draws[0].kept.append(0)
        return draws

    def _rewards(self, draw: _Draw) -> np.ndarray:
        """Returns the shaped rewards of the kept groups, as [groups, samples]."""
        rollouts = draw.rollouts
        rewards = rollouts.rewards[draw.kept]
        shaping = self.config.reward_shaping
        if not shaping.enabled:
            return rewards
        for group, group_rewards in zip(draw.kept, rewards, strict=True):
            if self.config.use_dynamic_sampling and not has_signal(group_rewards):
                continue  # it only fills a last step, and must teach nothing
            prompt = rollouts.groups[group][0].prompt
            limit = min(self.rollouts.max_completion_length, self.policy.plan.max_length - len(prompt.tokens))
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
