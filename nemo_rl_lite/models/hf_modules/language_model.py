"""Runs a transformers model up to its output head, with its own attention or with one that the caller brings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from nemo_rl_lite.errors import UnsupportedModel
from nemo_rl_lite.models.hf_modules import compat
from nemo_rl_lite.models.hf_modules.skeleton import has_score_head

OUR_ATTENTION = "nemo_rl_lite"


class MaskRule:
    """Takes the place of a mask. `sees(batch, head, queries, keys)` tells, by position, which keys a query sees."""

    def __init__(self, mask_function: Callable[..., Tensor], **_: object) -> None:
        self.sees = mask_function


@dataclass(frozen=True)
class AttentionCall:
    """One call of attention. Its tensors are [tokens, heads, head size], after RoPE, and all equally wide."""

    index: int
    """Its place among the calls of a forward pass."""
    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    mask: object
    options: dict[str, Any]


class LanguageModel(nn.Module):
    """A model whose head computes nothing. `forward` returns the head's input, so that no logits ever exist."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.has_score_head = has_score_head(model)
        head = self.head
        if not isinstance(head, nn.Linear) or (self.has_score_head and head.bias is not None):
            raise UnsupportedModel("The model's output head is not one linear layer.")
        head.forward = self._skip_head  # type: ignore[method-assign, assignment]
        for module in model.modules():
            vars(module)[OUR_ATTENTION] = self._attend
        self.attend: Callable[[AttentionCall], Tensor] | None = None
        """What `forward` was last given. It stays, because recompute calls it again in the backward pass."""
        self.calls = 0
        self._own_attention = compat.attention_name(model)
        self._attention_in_use = self._own_attention
        self._hidden: list[Tensor] = []
        self._head_output: Tensor | None = None

    @property
    def head(self) -> Any:
        return getattr(self.model, "score", None) if self.has_score_head else self.model.get_output_embeddings()

    @property
    def vocab_size(self) -> int:
        return len(self.model.get_input_embeddings().weight) if self.has_score_head else self.head.out_features

    def forward(
        self, tokens: Tensor, positions: Tensor | None = None, attend: Callable[[AttentionCall], Tensor] | None = None
    ) -> Tensor:
        """Takes [rows, tokens], and returns [rows, tokens, hidden size]. With `attend` there is one row."""
        inputs: dict[str, Any] = {"use_cache": False}
        if positions is not None:
            inputs["position_ids"] = positions
        return self._run(tokens, attend, inputs)[0]

    def continued(self, tokens: Tensor, cache_name: str, cache: object) -> tuple[Tensor, Any]:
        """Runs whole rows if the model's own cache is None, and else only their last tokens. Also gives the cache."""
        inputs = {"use_cache": True, cache_name: cache}
        if cache is not None and cache_name == "past_key_values":  # Mamba's would want a mask of the new tokens alone
            inputs["attention_mask"] = torch.ones_like(tokens)
        hidden, output = self._run(tokens if cache is None else tokens[:, -1:], None, inputs)
        return hidden, output[cache_name]

    def logits_from(self, head_output: Tensor) -> Tensor:
        """Returns the logits that the model makes of a head's output of [vocabulary]."""
        self._head_output = head_output[None, None]
        try:
            return self._run(torch.ones(1, 1, dtype=torch.int64), None, {"use_cache": False})[1].logits[0, 0]
        finally:
            self._head_output = None

    def _run(
        self, tokens: Tensor, attend: Callable[[AttentionCall], Tensor] | None, inputs: dict[str, Any]
    ) -> tuple[Tensor, Any]:
        attention = OUR_ATTENTION if attend else self._own_attention
        if attention != self._attention_in_use:
            compat.set_attention(self.model, attention)
            self._attention_in_use = attention
        self.attend = attend
        self.calls = 0
        self._hidden.clear()
        # Without a mask some models are not causal, and others search the positions for packed samples, and wait.
        output = self.model(
            **{"input_ids": tokens, "attention_mask": torch.ones_like(tokens), **inputs}, return_dict=True
        )
        if len(self._hidden) != 1 or self._hidden[0].shape[:-1] != tokens.shape:
            raise UnsupportedModel("The model does not call its output head once, with one vector for each token.")
        return self._hidden.pop(), output

    def _skip_head(self, hidden: Tensor) -> Tensor:
        self._hidden.append(hidden)
        if self._head_output is not None:
            return self._head_output
        if self.has_score_head:  # the model goes on to pick each row's last
            return hidden.new_zeros(*hidden.shape[:-1], 1)
        return hidden.new_empty(len(hidden), 0, self.head.out_features)

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: object, options: dict[str, Any]
    ) -> Tensor:
        assert self.attend
        scale = options.pop("scaling", None) or query.shape[-1] ** -0.5
        size = max(key.shape[-1], value.shape[-1])  # MLA's values are narrower than its keys
        tensors = [_widened(tensor.squeeze(0).transpose(0, 1), size) for tensor in (query, key, value)]
        call = AttentionCall(self.calls, module, tensors[0], tensors[1], tensors[2], scale, mask, options)
        self.calls += 1
        return self.attend(call)[None, :, :, : value.shape[-1]].contiguous()


def _widened(tensor: Tensor, size: int) -> Tensor:
    return tensor if tensor.shape[-1] == size else F.pad(tensor, (0, size - tensor.shape[-1]))


def _our_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    return vars(module)[OUR_ATTENTION](module, query, key, value, attention_mask, options), None


AttentionInterface.register(OUR_ATTENTION, _our_attention)
AttentionMaskInterface.register(OUR_ATTENTION, MaskRule)
