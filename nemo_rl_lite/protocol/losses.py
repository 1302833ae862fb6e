"""What a loss is and what it may ask of the output head, with the parts that losses share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

type Loss = Callable[[Tensor, Mapping[str, Tensor]], tuple[Tensor, Mapping[str, Tensor]]]
"""Takes the log-probs of a microbatch's trained tokens, and those tokens' `Sample.values`.

Returns the loss of each token and any metrics to log, also for each token. Both are summed over all microbatches
and ranks and then divided once, by a count for the whole batch, so that no layout changes the result.
`values["sample"]` numbers each token's sample within the microbatch, from 0.
"""


@dataclass(frozen=True)
class HeadNeeds:
    """What a loss needs from the output head. The loss declares it in attributes of these names."""

    tokenwise: bool = False
    """No token's loss depends on another token, which saves one pass over the logits."""
    candidates: str | None = None
    """The name of a value that holds k token ids for each token, such as a teacher's top k. The loss then gets their
    log-probs too, with a gradient, as `values["candidate_logprobs"]` of shape [tokens, k]."""
    entropy: bool = False
    """The loss gets the entropy of each token's distribution, with a gradient, as `values["entropy"]`."""
    untruncated: bool = False
    """The loss also gets log-probs without top-k and top-p, with a gradient, as `values["untruncated_logprobs"]`."""

    @classmethod
    def of(cls, loss: Loss) -> HeadNeeds:
        return cls(**{need.name: getattr(loss, need.name) for need in fields(cls) if hasattr(loss, need.name)})


class NegativeLogLikelihood:
    """The loss of supervised fine-tuning."""

    tokenwise = True

    def __call__(self, logprobs: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        return -logprobs, {}


def sample_sums(per_token: Tensor, sample: Tensor) -> Tensor:
    """Returns, for each token, the sum over its sample. `sample` is `values["sample"]`."""
    sums = per_token.new_zeros(int(sample.max()) + 1).index_add(0, sample, per_token)
    return sums[sample]


def sample_means(per_token: Tensor, sample: Tensor) -> Tensor:
    """Returns, for each token, the mean over its sample."""
    return sample_sums(per_token, sample) / sample.bincount()[sample]
