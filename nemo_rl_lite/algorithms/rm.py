"""Reward modelling, with the loss of Bradley and Terry (1952)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from nemo_rl_lite.algorithms.base import LoopConfig, RowFormat
from nemo_rl_lite.algorithms.preference import Pairs, PreferenceAlgorithm
from nemo_rl_lite.protocol.losses import Loss

if TYPE_CHECKING:
    from torch import Tensor


def bradley_terry_loss(scores: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """A model with a score head gives one score for each sample, where others give log-probs."""
    from torch.nn.functional import logsigmoid

    chosen, rejected = scores.view(-1, 2).unbind(1)
    margins = chosen - rejected
    metrics = {"accuracy": margins > 0, "margin": margins, "chosen_reward": chosen, "rejected_reward": rejected}
    return Pairs(values).result(-logsigmoid(margins), **metrics)


class RewardModelling(PreferenceAlgorithm[LoopConfig]):
    """Trains a model to give each chosen reply a higher score than its rejected one."""

    name = "rm"
    config_class = LoopConfig
    row_format = RowFormat.SCORED_PAIRS

    @property
    def loss(self) -> Loss:
        return bradley_terry_loss


ALGORITHM = RewardModelling
