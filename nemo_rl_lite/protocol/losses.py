"""The losses, token by token. Each is a `types.Loss`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nemo_rl_lite.config.settings import LossFnConfig

if TYPE_CHECKING:
    from torch import Tensor

MAX_LOG_RATIO = 20.0  # keeps exp() and its gradient finite


class NegativeLogLikelihood:
    tokenwise = True

    def __call__(self, logprobs: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        return -logprobs, {}


@dataclass(frozen=True)
class LikelihoodBySource:
    """The same loss, with each source's part of it as a figure. Reads `source`, which counts from 0."""

    sources: int
    tokenwise = True

    def __call__(self, logprobs: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        losses = -logprobs
        return losses, {f"source_{at}": losses.detach() * (values["source"] == at) for at in range(self.sources)}


@dataclass(frozen=True)
class PolicyLoss:
    """GRPO's loss. Reads `advantages`, `weights` and `sampler_logprobs`, and with a KL term `reference_logprobs`.

    Without `old_logprobs` the policy has not moved since it sampled, so its own log-probs are the old ones.
    """

    settings: LossFnConfig

    @property
    def tokenwise(self) -> bool:
        return not self.settings.sequence_level_importance_ratios

    def __call__(self, logprobs: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        settings, advantages = self.settings, values["advantages"]
        old = values.get("old_logprobs", logprobs.detach())
        log_ratio = logprobs - old if self.tokenwise else sample_means(logprobs - old, values["sample"])
        ratio, low, high = _bounded(log_ratio).exp(), 1 - settings.ratio_clip_min, 1 + settings.ratio_clip_max
        clipped = (ratio > high) & (advantages > 0)
        if settings.use_cispo:
            loss = -ratio.detach().clamp(max=high) * advantages * logprobs
        else:
            loss = -(ratio * advantages).minimum(ratio.clamp(low, high) * advantages)
            clipped |= (ratio < low) & (advantages < 0)
        gap = old - values["sampler_logprobs"]
        if settings.use_importance_sampling_correction:
            loss = loss * _bounded(gap).exp().clamp(max=settings.truncated_importance_sampling_ratio)
        kl = logprobs.new_zeros(logprobs.shape)
        if settings.reference_policy_kl_penalty:
            to_reference = _bounded(values["reference_logprobs"] - logprobs)
            kl = to_reference.expm1() - to_reference
            on_policy = _bounded(logprobs - old).exp() if settings.use_on_policy_kl_approximation else 1
            loss = loss + settings.reference_policy_kl_penalty * kl * on_policy
        return loss * values["weights"], {"kl": kl, "logprob_error": gap.abs(), "clip_fraction": clipped}


def loss_weights(settings: LossFnConfig, lengths: np.ndarray, max_length: int) -> tuple[np.ndarray, float]:
    """From the samples' trained tokens: the weight of each sample's tokens, and what the sum is divided by."""
    if not settings.token_level_loss:
        return 1 / lengths, len(lengths)
    return np.ones(len(lengths)), len(lengths) * max_length if settings.normalize_by_max_length else int(lengths.sum())


def sample_sums(per_token: Tensor, sample: Tensor) -> Tensor:
    """For each token, the sum over its sample. `sample` is `values["sample"]`."""
    return per_token.new_zeros(int(sample.max()) + 1).index_add(0, sample, per_token)[sample]


def sample_means(per_token: Tensor, sample: Tensor) -> Tensor:
    return sample_sums(per_token, sample) / sample.bincount()[sample]


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
