"""The KL divergence between a student and its teacher, over the teacher's top k or from the sampled token."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from nemo_rl_lite.algorithms.ppo_loss import bounded
from nemo_rl_lite.config.section import Section

if TYPE_CHECKING:
    from torch import Tensor

TEACHER_IDS = "teacher_ids"
TEACHER_LOGPROBS = "teacher_logprobs"
LOG_OF_ZERO = -100.0
"""The teacher's log-prob for a token to which it is taken to give no probability. NeMo-RL has the same."""


class KlConfig(Section):
    """Distillation's settings under `loss_fn`."""

    kl_type: Literal["reverse", "forward", "mixed"] = "mixed"
    """Distillation's divergence. `reverse` is KL(student, teacher), and `forward` is KL(teacher, student)."""
    mixed_kl_weight: Annotated[float, Field(ge=0, le=1)] = 0.5
    """With `mixed`: the weight of the forward KL. The reverse KL has the rest."""
    zero_outside_topk: bool = False
    """Compare the student's whole distribution with a teacher that has no probability outside its top k. If false,
    both are renormalised over the teacher's top k."""

    def combined(self, forward: Tensor, reverse: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns what a loss does."""
        weight = {"forward": 1.0, "reverse": 0.0, "mixed": self.mixed_kl_weight}[self.kl_type]
        return weight * forward + (1 - weight) * reverse, {"forward_kl": forward, "reverse_kl": reverse}


@dataclass(frozen=True)
class TopKKlLoss:
    """Reads `teacher_ids` and `teacher_logprobs`, which are [tokens, k]."""

    config: KlConfig
    tokenwise = True
    candidates = TEACHER_IDS

    @property
    def entropy(self) -> bool:
        return self.config.zero_outside_topk

    def __call__(self, logprobs: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        teacher = values[TEACHER_LOGPROBS].log_softmax(1)
        student = values["candidate_logprobs"]
        if not self.config.zero_outside_topk:
            student = student.log_softmax(1)
        forward = (teacher.exp() * (teacher - student)).sum(1)
        if not self.config.zero_outside_topk:
            return self.config.combined(forward, (student.exp() * (student - teacher)).sum(1))
        outside = 1 - student.exp().sum(1)
        cross_entropy = -(student.exp() * teacher).sum(1) - outside * LOG_OF_ZERO
        return self.config.combined(forward, cross_entropy - values["entropy"])


@dataclass(frozen=True)
class SampledKlLoss:
    """Estimates that are unbiased in value and in gradient. Reads `teacher_logprobs` and `sampler_logprobs`.

    Each is weighted by the probability over the sampler's, so they hold also after the step's first update.
    """

    config: KlConfig
    tokenwise = True

    def __call__(self, logprobs: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        teacher = values[TEACHER_LOGPROBS]
        student_weight = bounded(logprobs - values["sampler_logprobs"]).exp()
        teacher_weight = bounded(teacher - values["sampler_logprobs"]).exp()
        reverse = student_weight * (logprobs - teacher).detach()
        # The two weights have the same mean. Their difference makes the gradient 0 where both models agree.
        forward = teacher_weight * (teacher - logprobs) + student_weight - teacher_weight
        return self.config.combined(forward, reverse)
