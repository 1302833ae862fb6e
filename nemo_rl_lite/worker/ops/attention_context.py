"""What a model's layers are told about one forward pass, and what they call to attend."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


class AttentionLayer(Protocol):
    """What a context needs to know of the layer that calls it."""

    @property
    def index(self) -> int:
        """The layer's place among the attention layers of this pipeline stage, and so in the KV cache."""

    @property
    def is_mla(self) -> bool: ...

    @property
    def window(self) -> int | None: ...

    @property
    def sinks(self) -> Tensor | None:
        """gpt-oss's attention sinks: one logit for each head."""


@dataclass(frozen=True)
class RecurrentInputs:
    """One recurrent layer's inputs and weights, for this TP rank's heads. `Recurrent` explains the terms."""

    index: int
    """The layer's place among the recurrent layers of this pipeline stage, and so in the state cache."""
    qkv: Tensor
    """[tokens, channels], before the convolution."""
    log_decay: Tensor
    """[tokens, heads] in float32: the logarithm of the share of the state that a token keeps."""
    beta: Tensor
    """[tokens, heads] in float32: how strongly a token writes."""
    conv_weight: Tensor
    """[channels, width]."""
    conv_bias: Tensor | None
    skip: Tensor | None
    """[heads]: Mamba's D, by which a token's value is added to its output."""


class AttentionContext:
    """Does every layer's attention or recurrence in one forward pass, and holds what the MoE routers read and write.

    It is an argument and never a global, because recompute runs attention again in the backward pass.
    """

    is_decode = False
    reads_kv_cache = False
    """Whether earlier tokens' keys come from the KV cache, where MLA has only its latent vectors."""
    takes_fused_qkv = False
    """Whether `attend_fused_qkv` can do all that lies between the QKV projection and the output projection."""
    rotate: Callable[[Tensor], Tensor]
    """Applies RoPE at this pass's positions."""

    def __init__(self, token_counts: Tensor | None = None) -> None:
        self.token_counts = token_counts
        """For the routers: how many samples each token is part of. 0 for padding."""
        self.routes: dict[int, Tensor] = {}
        """For each MoE layer, counted among those alone: the experts that this rank's tokens chose."""
        self.replayed_routes: Tensor | None = None
        """The experts that this rank's tokens must take, as [tokens, MoE layers, top k]."""
        self.aux_loss: Callable[[int, Tensor, Tensor], Tensor] | None = None
        """From an MoE layer, its router's scores and the chosen experts: that layer's weighted load-balancing loss."""

    @property
    def positions(self) -> Tensor:
        """Each token's position in its sample, for a model that applies positions itself."""
        raise NotImplementedError

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Returns a layer's attention output. Tensors are [tokens, heads, head size], before RoPE."""
        raise NotImplementedError

    def recur(self, inputs: RecurrentInputs) -> Tensor:
        """Returns the output of a layer's convolution and recurrence, as [tokens, heads, value size]."""
        raise NotImplementedError

    def attend_fused_qkv(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, qk_norms: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        """Attends from views of the QKV projection's output. `query` is [tokens, KV heads, heads of each, head size].

        `qk_norms` are the weights of the queries' and keys' norms, if the model has them.
        """
        raise NotImplementedError

    def store_kv(self, layer: AttentionLayer, *planes: Tensor) -> None:
        """Fills the KV cache in a prefill, with keys and values or with MLA's one latent vector."""
