"""What the DTensor backend knows of a model. `hf_modules/trace.py` finds it out by running the model's own code."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from nemo_rl_lite.models.architecture import Architecture, AttentionShape


@dataclass(frozen=True)
class TracedAttention:
    """One call of attention in a forward pass. Keys and values are padded to the wider of the two."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    is_split: bool = False
    """Whether TP splits the heads. Some plans gather the projections' outputs instead."""


@dataclass(frozen=True)
class SplitParameters:
    """Numbers of parameters. Those that TP would split are counted apart."""

    replicated: int
    split: int

    def on_one_rank(self, tp: int) -> int:
        return self.replicated + self.split // tp


@dataclass(frozen=True)
class Footprint:
    """What the memory estimate needs."""

    parameters: SplitParameters
    """All that are loaded."""
    in_layers: SplitParameters
    largest_layer: SplitParameters
    adapters_per_rank: int
    """The parameters of LoRA at rank 1."""
    active_parameters: int
    """Those in the layers that one token passes through."""
    saved_whole: int
    """The bytes that one token saves for the backward pass, in tensors that are as wide as the hidden states."""
    saved_inner: int
    """The same in all other tensors."""
    saved_scores: int
    """The same for each key that it sees, where the model's own attention saves its scores."""
    tp_splits_inner: bool


@dataclass(frozen=True, kw_only=True)
class TracedModel(Architecture):
    """A model that runs as transformers' own modules.

    Of `Architecture` it fills in what the sampler and the driver read. Its `layers` are the calls of attention.
    """

    why_not_megatron: str | None = None
    """Set if the plan chose this backend, and the settings did not."""
    runs_remote_code: bool
    changes_with_length: bool
    """Whether `max_length` is where its RoPE starts to depend on the length, so that no sampler could match it."""
    loaded: frozenset[str]
    """The parameters and buffers that text passes through. An export carries the others over."""
    decoder_layers: tuple[str, ...]
    """The modules that FSDP gathers, and that are recomputed, one at a time."""
    adapted: tuple[str, ...]
    """The linear layers that LoRA adapts."""
    attention: tuple[TracedAttention, ...]
    """Empty if the model runs the plain way: each sample as a row of its own, with the model's own attention."""
    why_plain: str | None
    own_attention: Literal["sdpa", "eager"]
    own_cache: str | None
    """In the plain way: the argument that takes the model's cache, if decoding with that passed the probe."""
    logit_scale: float
    logit_soft_cap: float | None
    has_experts_interface: bool
    """Whether it has stacked experts that transformers can compute in several ways."""
    groups_experts: bool
    """Whether their sizes suit PyTorch's grouped matrix multiply."""
    waits_for_host: bool
    """Whether a forward pass reads a value on the host, or copies one from there. No CUDA graph can hold that."""
    tp_styles: Mapping[str, str]
    """For each module that the model's own plan names, how TP treats it."""
    tp_counts: Mapping[str, int]
    """What TP must divide, by a description for users."""
    why_no_tp: str | None
    footprint: Footprint

    def attention_shape(self, layer: int, tp: int) -> AttentionShape:
        if not self.attention:  # at most what the model's own cache holds
            return AttentionShape(1, 1, self.hidden_size)
        attention = self.attention[layer]
        shards = tp if attention.is_split else 1
        return AttentionShape(attention.heads // shards, attention.kv_heads // shards, attention.head_size)

    @property
    def active_parameters(self) -> int:
        return self.footprint.active_parameters

    @property
    def parameters(self) -> int:
        return self.footprint.parameters.on_one_rank(1)
