"""PPO's clipped objective as GRPO and its variants use it, with its settings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import Field

from nemo_rl_lite.config.section import Positive, PositiveOrZero, Section
from nemo_rl_lite.errors import ConfigIssue
from nemo_rl_lite.protocol.losses import sample_means, sample_sums

if TYPE_CHECKING:
    from torch import Tensor

MAX_LOG_RATIO = 20.0  # keeps exp() and its gradient finite
_OF_THE_KL = (
    *("use_on_policy_kl_approximation", "kl_importance_ratio", "reference_policy_kl_type"),
    *("kl_input_clamp_value", "kl_output_clamp_value", "untruncated_kl"),
)
_OF_THE_CORRECTION = (
    *(f"truncated_importance_sampling_{name}" for name in ("ratio", "ratio_min", "type")),
    "sequence_level_importance_weights",
)


class LossFnConfig(Section):
    """GRPO's settings under `loss_fn`."""

    reference_policy_kl_penalty: PositiveOrZero = 0.0
    """Weight of the KL term against the starting model. With 0 no reference model is kept."""
    use_on_policy_kl_approximation: bool = False
    """Give the KL term the gradient of the reverse KL, not that of the plain k3 estimate."""
    kl_importance_ratio: Literal["current", "sampler"] | None = None
    """The same, but with the ratio to the policy that is being updated or to the sampler, and not to the old policy."""
    reference_policy_kl_type: Literal["k1", "k2", "k3"] = "k3"
    """Schulman's estimate of the KL."""
    kl_input_clamp_value: Positive | None = None
    """Clamp the log-ratio to the reference model to this size. Unset: 20, which only keeps it finite."""
    kl_output_clamp_value: Positive | None = None
    """Clamp each token's KL term to this size."""
    untruncated_kl: bool = False
    """Take the KL between the whole distributions, and not between what `top_k` and `top_p` leave of them."""
    ratio_clip_min: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The ratio is clipped below at 1 minus this. It is exactly 1 in a step's first update."""
    ratio_clip_max: PositiveOrZero = 0.2
    """The ratio is clipped above at 1 plus this."""
    ratio_clip_c: Annotated[float, Field(gt=1)] | None = None
    """Dual clipping: where the advantage is negative, the ratio is also capped at this."""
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
    truncated_importance_sampling_ratio: Annotated[float, Field(ge=1)] | None = 2.0
    """The upper bound of that weight; `null` for none."""
    truncated_importance_sampling_ratio_min: PositiveOrZero | None = None
    """Its lower bound."""
    truncated_importance_sampling_type: Literal["tis", "icepop", "seq-mask-tis"] = "tis"
    """Clamp a weight to the bounds, or drop a token that is outside them, or a sample whose geometric mean is."""
    sequence_level_importance_weights: bool = False
    """One such weight for each sample: the product of its tokens'."""

    def issues(self) -> Iterator[ConfigIssue]:
        if self.untruncated_kl and self.use_on_policy_kl_approximation:
            rule = "The old log-probs are truncated, so with untruncated_kl there is no ratio to them."
            yield ConfigIssue(
                "loss_fn.use_on_policy_kl_approximation", True, rule, "loss_fn.kl_importance_ratio=current"
            )
        if self.normalize_by_max_length and not self.token_level_loss:
            key = "loss_fn.token_level_loss"
            yield ConfigIssue(key, False, "loss_fn.normalize_by_max_length needs it.", f"{key}=true")

    def unused(self) -> dict[str, str]:
        """Returns the names that have no effect, each with the cause."""
        unused = {}
        if self.kl_importance_ratio:
            unused["use_on_policy_kl_approximation"] = "kl_importance_ratio, which takes its place"
        if not self.reference_policy_kl_penalty:
            unused |= dict.fromkeys(_OF_THE_KL, "reference_policy_kl_penalty=0")
        if self.use_cispo:
            unused["ratio_clip_min"] = unused["ratio_clip_c"] = "use_cispo=true"
        if not self.use_importance_sampling_correction:
            unused |= dict.fromkeys(_OF_THE_CORRECTION, "use_importance_sampling_correction=false")
        return unused


@dataclass(frozen=True)
class PpoLoss:
    """GRPO's loss. Reads `advantages`, `weights` and `sampler_logprobs`, and with a KL term `reference_logprobs`.

    The old log-probs are the trainer's at the start of the step, so without `old_logprobs` they are its own. The ratio
    is clipped around them. The correction for the sampler covers the rest of the way to the weights that sampled.
    """

    config: LossFnConfig

    @property
    def tokenwise(self) -> bool:
        config = self.config
        masks_samples = config.truncated_importance_sampling_type == "seq-mask-tis"
        return not (
            config.sequence_level_importance_ratios or config.sequence_level_importance_weights or masks_samples
        )

    @property
    def untruncated(self) -> bool:
        return self.config.untruncated_kl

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
        if config.ratio_clip_c:
            loss = loss.where(advantages >= 0, loss.minimum(-advantages * config.ratio_clip_c))

        sampler_log_ratio = old_logprobs - values["sampler_logprobs"]
        if config.use_importance_sampling_correction:
            loss = loss * self._importance_weights(sampler_log_ratio, values)

        kl = logprobs.new_zeros(logprobs.shape)
        if config.reference_policy_kl_penalty:
            kl, weighted_kl = self._kl(values["untruncated_logprobs"] if self.untruncated else logprobs, values)
            loss = loss + config.reference_policy_kl_penalty * weighted_kl

        metrics = {"kl": kl, "logprob_error": sampler_log_ratio.abs(), "clip_fraction": clipped}
        return loss * values["weights"], metrics

    def _importance_weights(self, log_ratio: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        config = self.config
        whole = sample_sums(log_ratio, values["sample"]) if config.sequence_level_importance_weights else log_ratio
        weights = bounded(whole).exp()
        low = config.truncated_importance_sampling_ratio_min or 0.0
        high = config.truncated_importance_sampling_ratio or math.inf
        if config.truncated_importance_sampling_type == "tis":
            return weights.clamp(low, high)
        judged = weights
        if config.truncated_importance_sampling_type == "seq-mask-tis":
            judged = sample_means(log_ratio, values["sample"]).exp()
        return weights * ((low <= judged) & (judged <= high))

    def _kl(self, logprobs: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Returns the estimate for each token, and the term that the loss takes."""
        config = self.config
        unclamped = values["reference_logprobs"] - logprobs
        limit = config.kl_input_clamp_value or MAX_LOG_RATIO
        log_ratio = unclamped.clamp(-limit, limit)
        estimates = {"k1": -log_ratio, "k2": log_ratio**2 / 2, "k3": log_ratio.expm1() - log_ratio}
        kl = estimates[config.reference_policy_kl_type]
        term = kl
        if config.kl_importance_ratio or config.use_on_policy_kl_approximation:
            current = logprobs.detach()
            against = {
                None: values.get("old_logprobs", current),
                "current": current,
                "sampler": values["sampler_logprobs"],
            }
            weight = bounded(logprobs - against[config.kl_importance_ratio]).exp()
            if config.kl_input_clamp_value:  # a clamped token gives no gradient at all
                weight = weight.where(log_ratio == unclamped, weight.detach())
            term = kl * weight
        if config.kl_output_clamp_value:
            term = term.clamp(-config.kl_output_clamp_value, config.kl_output_clamp_value)
        return kl, term


def loss_weights(config: LossFnConfig, lengths: np.ndarray, max_length: int) -> tuple[np.ndarray, float]:
    """Returns the weight of each sample's tokens, and the loss's denominator. `lengths` count trained tokens."""
    if not config.token_level_loss:
        return 1 / lengths, len(lengths)
    if config.normalize_by_max_length:
        return np.ones(len(lengths)), len(lengths) * max_length
    return np.ones(len(lengths)), int(lengths.sum())


def bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
