"""Samples, requests, completions and updates: the values that the driver and the workers exchange."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    from tokenizers import Tokenizer


@dataclass(frozen=True)
class Routing:
    """The experts that the sampler chose, as [tokens, layers with experts, top k]. A sample's last token has none."""

    prompt: np.ndarray
    """The experts of the prompt less its last token. A group's samples share this array."""
    completion: np.ndarray
    """The experts of the tokens after those."""

    def from_token(self, start: int) -> np.ndarray:
        return np.concatenate([self.prompt[start:], self.completion[max(0, start - len(self.prompt)) :]])


@dataclass(frozen=True)
class Sample:
    """One sequence. `mask[i]` is true when token `i` is trained, given the tokens before it.

    Samples with the same `group` share their first `prompt_length` tokens, which are then computed once.
    `values` holds arrays with one number for each token, such as advantages, for the loss to read.
    With `routing`, the trainer sends each token to those experts and not to the ones that it would choose.
    """

    tokens: np.ndarray
    mask: np.ndarray
    group: int | None = None
    prompt_length: int = 1
    values: Mapping[str, np.ndarray] = field(default_factory=dict)
    routing: Routing | None = None

    def __post_init__(self) -> None:
        if len(self.tokens) <= self.prompt_length or self.prompt_length < 1:
            raise ValueError("A sample needs a prompt of at least one token, and one token after it.")
        if any(len(array) != len(self.tokens) for array in (self.mask, *self.values.values())):
            raise ValueError("A sample's mask and values must have one entry for each token.")
        if self.mask.dtype != bool or self.mask[: self.prompt_length].any():
            raise ValueError("A sample's mask must be boolean, and false for the first token and the whole prompt.")
        if self.routing and len(self.routing.prompt) + len(self.routing.completion) != len(self.tokens) - 1:
            raise ValueError("A sample's routing must have one entry for each token but the last.")

    @classmethod
    def to_score(cls, tokens: Sequence[int] | np.ndarray, pad_token_id: int | None = None) -> Self:
        """Returns the sample for which a model with a score head gives these tokens' score, in place of a log-prob.

        As in transformers, the head reads the last token that is not padding. A trained token 0 follows that one.
        """
        real = np.flatnonzero(np.asarray(tokens) != pad_token_id)
        length = int(real[-1]) + 1 if len(real) else 1
        return cls(np.append(tokens[:length], 0).astype(np.int64), np.arange(length + 1) == length)

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def trained_tokens(self) -> int:
        return int(self.mask.sum())

    def with_values(self, **values: np.ndarray | float) -> Self:
        """Returns a copy with more values. A number stands for every token."""
        arrays = {}
        for name, value in values.items():
            arrays[name] = np.full((self.length, *np.shape(value)[1:]), value, np.float32)
        return replace(self, values={**self.values, **arrays})


@dataclass(frozen=True)
class SamplingParams:
    """How logits become probabilities. The sampler and the trainer take the same one, so their log-probs agree."""

    vocab_size: int
    """Output rows from here on have no token, and get no probability."""
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    @property
    def truncated(self) -> bool:
        return self.top_k is not None or self.top_p < 1


@dataclass(frozen=True)
class StopCriteria:
    """What ends a completion before its length limit."""

    token_ids: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()
    decoder: Tokenizer | None = None
    """Needed with `strings`."""


@dataclass(frozen=True)
class Request:
    """One completion to sample. Requests with the same `group` have the same prompt."""

    group: int
    prompt: np.ndarray
    max_new_tokens: int
    seed: int
    """From 0 to 2**63 - 1, and different for each sample. A later turn of a sample has the same."""
    history: Sequence[int] | np.ndarray = ()
    """What follows the prompt already: earlier turns and tool output."""


@dataclass(frozen=True)
class Completion:
    """The tokens that were sampled for one request, with their log-probs."""

    tokens: np.ndarray
    logprobs: np.ndarray
    stopped: bool
    """False if the length limit cut it off."""
    routes: Sequence[float] = ()
    """With experts, a hash of those that the sampler chose for each token, for `Sample.values["sampler_routes"]`."""
    routing: Routing | None = None
    """With `policy.router_replay.enabled`: of the prompt, the history and these tokens, for `Sample.routing`."""
    versions: Sequence[int] = ()
    """With samplers apart: for each token, the steps for which a run had trained the weights. 0 outside a run."""


@dataclass(frozen=True)
class Update:
    """What one optimizer step reports."""

    figures: dict[str, float]
    """Also known as `metrics`: the `loss`, and the mean over trained tokens of each metric that the loss returned."""
    grad_norm: float
    """Before clipping. If it is not finite, the update was skipped on all ranks."""
    optimizer_seconds: float
    peak_memory: int
    expert_imbalance: float = 0.0
    """The busiest expert's tokens over the mean, averaged over layers. 0 for a model without experts."""

    @property
    def metrics(self) -> dict[str, float]:
        return self.figures
