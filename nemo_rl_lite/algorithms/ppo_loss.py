"""PPO's clipped objective as GRPO and its variants use it, with its settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from nemo_rl_lite.config.section import PositiveOrZero, Section
from nemo_rl_lite.protocol.losses import sample_means

if TYPE_CHECKING:
    from torch import Tensor

MAX_LOG_RATIO = 20.0  # keeps exp() and its gradient finite


class LossFnConfig(Section):
    """GRPO's settings under `loss_fn`."""

    reference_policy_kl_penalty: PositiveOrZero = 0.0
    """Weight of the KL term against the starting model. With 0 no reference model is kept."""
    use_on_policy_kl_approximation: bool = False
    """Give the KL term the gradient of the reverse KL, not that of the plain k3 estimate."""
    ratio_clip_min: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The ratio is clipped below at 1 minus this. It is exactly 1 in a step's first update."""
    ratio_clip_max: PositiveOrZero = 0.2
    """The ratio is clipped above at 1 plus this."""
    token_level_loss: bool = True
    """Average over all tokens. If false, average within each sample and then over samples."""
    normalize_by_max_length: bool = False
    """Divide the sum over tokens by samples times the longest completion allowed, as Dr. GRPO does."""
    use_cispo: bool = False
    """Cap the ratio at 1 plus `ratio_clip_max` and keep every token's gradient, as CISPO does."""
    sequence_level_importance_ratios: bool = False
    """One ratio for each sample, as in GSPO."""
    use_importance_sampling_correction: bool | None = None
    """Weight each token by its probability in the trainer over that in the sampler. Unset: with FP8 or a lag."""
    truncated_importance_sampling_ratio: Annotated[float, Field(ge=1)] = 2.0
    """The cap on that weight."""


@dataclass(frozen=True)
class PpoLoss:
    """GRPO's loss. Reads `advantages`, `weights` and `sampler_logprobs`, and with a KL term `reference_logprobs`.

    The old log-probs are the trainer's at the start of the step, so without `old_logprobs` they are its own. The ratio
    is clipped around them. The correction for the sampler covers the rest of the way to the weights that sampled.
    """

    config: LossFnConfig

    @property
    def tokenwise(self) -> bool:
        return not self.config.sequence_level_importance_ratios

    def __call__(self, logprobs: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        config = self.config
        advantages = values["advantages"]
        old_logprobs = values.get("old_logprobs", logprobs.detach())

        log_ratio = logprobs - old_logprobs
        if config.sequence_level_importance_ratios:
            log_ratio = sample_means(log_ratio, values["sample"])
        ratio = bounded(log_ratio).exp()
        low = 1 - config.ratio_clip_min
        high = 1 + config.ratio_clip_max
        clipped = (ratio > high) & (advantages > 0)
        if config.use_cispo:
            loss = -ratio.detach().clamp(max=high) * advantages * logprobs
        else:
            loss = -(ratio * advantages).minimum(ratio.clamp(low, high) * advantages)
            clipped |= (ratio < low) & (advantages < 0)

        sampler_log_ratio = old_logprobs - values["sampler_logprobs"]
        if config.use_importance_sampling_correction:
            loss = loss * bounded(sampler_log_ratio).exp().clamp(max=config.truncated_importance_sampling_ratio)

        kl = logprobs.new_zeros(logprobs.shape)
        if config.reference_policy_kl_penalty:
            reference_log_ratio = bounded(values["reference_logprobs"] - logprobs)
            kl = reference_log_ratio.expm1() - reference_log_ratio
            kl_weight = bounded(logprobs - old_logprobs).exp() if config.use_on_policy_kl_approximation else 1
            loss = loss + config.reference_policy_kl_penalty * kl * kl_weight

        metrics = {"kl": kl, "logprob_error": sampler_log_ratio.abs(), "clip_fraction": clipped}
        return loss * values["weights"], metrics


def loss_weights(config: LossFnConfig, lengths: np.ndarray, max_length: int) -> tuple[np.ndarray, float]:
    """Returns the weight of each sample's tokens, and the loss's denominator. `lengths` count trained tokens."""
    if not config.token_level_loss:
        return 1 / lengths, len(lengths)
    if config.normalize_by_max_length:
        return np.ones(len(lengths)), len(lengths) * max_length
    return np.ones(len(lengths)), int(lengths.sum())


def bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
