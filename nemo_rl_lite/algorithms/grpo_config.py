"""The settings under `grpo`."""

from typing import Annotated

import numpy as np
from pydantic import Field

from nemo_rl_lite.algorithms.advantages import STD_EPSILON
from nemo_rl_lite.algorithms.base import Lag, RolloutConfig
from nemo_rl_lite.config.section import Count, Positive, PositiveOrZero, Section


class RewardScalingConfig(Section):
    """A linear map of each sample's total reward."""

    enabled: bool = False
    """Clamp each reward to the source range, and map that onto the target range. `train/reward` stays unscaled."""
    source_min: float = 0.0
    """The source range's lower end."""
    source_max: float = 1.0
    """Its upper end."""
    target_min: float = 0.0
    """The target range's lower end."""
    target_max: float = 1.0
    """Its upper end."""

    def scaled(self, rewards: np.ndarray) -> np.ndarray:
        if not self.enabled:
            return rewards
        return np.interp(rewards, (self.source_min, self.source_max), (self.target_min, self.target_max))


class RewardShapingConfig(Section):
    """A penalty for overlong completions."""

    enabled: bool = False
    """Lower the reward of completions that come near `max_new_tokens`, as DAPO does."""
    overlong_buffer_length: Count | None = None
    """The penalty rises from 0 over this many last tokens. Unset: a fifth of the longest completion."""
    overlong_buffer_penalty: Positive = 1.0
    """The penalty at the limit."""
    max_response_length: Count | None = None
    """That limit. Beyond it the penalty keeps rising. Unset: the longest completion that the prompt allows."""
    stop_properly_penalty_coef: Annotated[float, Field(ge=0, le=1)] | None = None
    """In place of the penalty, multiply the reward of a truncated completion by this."""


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
    use_leave_one_out_std: bool = False
    """Take the standard deviation without the sample too. Where the rest are all equal, nothing is divided."""
    std_epsilon: PositiveOrZero = STD_EPSILON
    """Added to the standard deviation."""
    whiten_advantages: bool = False
    """Then give the advantages mean 0 and variance 1 over all of the step's tokens, as REINFORCE++ does."""
    advantage_clip_low: float | None = None
    """Last, raise any lower advantage to this."""
    advantage_clip_high: float | None = None
    """Last, lower any higher advantage to this."""
    overlong_filtering: bool = False
    """Leave truncated completions out of the loss. Their rewards still count in their groups' baselines."""
    use_dynamic_sampling: bool = False
    """Replace groups whose rewards are all equal."""
    dynamic_sampling_max_gen_batches: Count = 10
    """End the run if this many batches of prompts do not fill one step."""
    batch_multiplier: Annotated[float, Field(ge=1)] = 1.0
    """With dynamic sampling: a batch has this many times a step's prompts. What a step does not need is discarded."""
    reward_scaling: RewardScalingConfig = RewardScalingConfig()
    reward_shaping: RewardShapingConfig = RewardShapingConfig()
    num_iterations: Count = 1
    """Passes over a step's samples, each in updates of `policy.train_global_batch_size`."""
    async_grpo: AsyncConfig = AsyncConfig()

    @property
    def prompts_per_batch(self) -> int:
        return int(self.num_prompts_per_step * self.batch_multiplier)

    @property
    def batches_vary(self) -> bool:
        return self.use_dynamic_sampling

    @property
    def lag(self) -> Lag | None:
        config = self.async_grpo
        return Lag(config.max_trajectory_age_steps, config.in_flight_weight_updates) if config.enabled else None
