"""Direct preference optimisation (Rafailov et al., 2023)."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nemo_rl_lite.algorithms.base import LoopConfig
from nemo_rl_lite.algorithms.preference import REFERENCE_LOGPROBS, Pairs, PreferenceAlgorithm
from nemo_rl_lite.config.section import Positive, PositiveOrZero
from nemo_rl_lite.errors import ConfigIssue

if TYPE_CHECKING:
    from torch import Tensor

    from nemo_rl_lite.config.settings import Settings


class DpoConfig(LoopConfig):
    """The settings under `dpo`."""

    reference_policy_kl_penalty: Positive = 0.1
    """DPO's beta. The larger it is, the nearer the model stays to where it started."""
    preference_loss_weight: PositiveOrZero = 1.0
    """Weight of the preference loss."""
    sft_loss_weight: PositiveOrZero = 0.0
    """Weight of the chosen reply's negative log-likelihood."""
    preference_average_log_probs: bool = False
    """In the preference loss, take the mean of a reply's log-probs and not their sum."""
    sft_average_log_probs: bool | None = None
    """The same for the chosen reply's negative log-likelihood. Unset: as `preference_average_log_probs`."""


@dataclass(frozen=True)
class DpoLoss:
    """DPO's sigmoid loss, with an SFT term on the chosen reply. Reads `reference_logprobs`."""

    config: DpoConfig

    def __call__(self, logprobs: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        from torch.nn.functional import logsigmoid

        config = self.config
        pairs = Pairs(values)
        rewards = config.reference_policy_kl_penalty * pairs.sums(logprobs - values[REFERENCE_LOGPROBS])
        if config.preference_average_log_probs:
            rewards = rewards / pairs.lengths
        margins = rewards[:, 0] - rewards[:, 1]
        preference_loss = -logsigmoid(margins)

        sft_loss = -pairs.sums(logprobs)[:, 0]
        averages = config.sft_average_log_probs
        if config.preference_average_log_probs if averages is None else averages:
            sft_loss = sft_loss / pairs.lengths[:, 0]

        return pairs.result(
            config.preference_loss_weight * preference_loss + config.sft_loss_weight * sft_loss,
            accuracy=margins > 0,
            margin=margins,
            chosen_reward=rewards[:, 0],
            rejected_reward=rewards[:, 1],
            preference_loss=preference_loss,
            sft_loss=sft_loss,
        )


class Dpo(PreferenceAlgorithm[DpoConfig]):
    """Makes each chosen reply likelier than its rejected one, by more than in the starting model."""

    name = "dpo"
    config_class = DpoConfig

    @classmethod
    def needs_reference_model(cls, settings: Settings) -> bool:
        return True

    @classmethod
    def check_settings(cls, settings: Settings) -> Iterator[ConfigIssue]:
        config: DpoConfig = settings.at(cls.name)
        if not config.preference_loss_weight and not config.sft_loss_weight:
            key = "dpo.preference_loss_weight"
            yield ConfigIssue(key, 0, "dpo.sft_loss_weight is 0 too, so nothing is learnt.", f"{key}=1")

    @property
    def loss(self) -> DpoLoss:
        return DpoLoss(self.config)


ALGORITHM = Dpo
