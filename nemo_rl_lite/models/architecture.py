"""A model's shape. `families` reads it from `config.json`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Literal

from nemo_rl_lite.models.score_head import ScoreHead


class Block(Enum):
    """What a layer is made of. Each block has a norm before it, and its output is added to its input."""

    ATTENTION = auto()
    RECURRENT = auto()
    MLP = auto()
    EXPERTS = auto()


@dataclass(frozen=True)
class Experts:
    """The shape and routing of a mixture of experts (MoE)."""

    layers: tuple[int, ...]
    """The layers that have experts in place of one MLP."""
    count: int
    top_k: int
    size: int
    normalized: bool = True
    """The chosen experts' weights add up to 1, before `scale`."""
    scale: float = 1.0
    groups: tuple[int, int] | None = None
    """The number of groups, and of those that a token may choose from. Scores are then sigmoids, chosen with a bias."""
    shared_size: int = 0
    shared_gate: bool = False
    """The shared expert's output is scaled by a sigmoid of the token."""
    clamp: float | None = None
    """If set, the activation is gpt-oss's SwiGLU, clamped to this."""
    router_name: str = "gate"
    shared_name: str = "shared_experts"
    stacked: Literal["interleaved", "concatenated"] | None = None
    """How the files hold a layer's experts in one tensor, if they do. See `stacked_experts`."""


@dataclass(frozen=True)
class Latent:
    """The shape of MLA: keys and values come from one short vector a token, and only the end of a head is rotated."""

    query_rank: int | None
    rank: int
    rope_size: int
    value_size: int
    interleaved: bool


@dataclass(frozen=True)
class Recurrent:
    """The shape of Mamba-2's layers or of a gated delta net's, both seen as linear attention.

    Each head has a state of [key size, value size]. A token decays it, adds its key times its value, and reads it with
    its query. Several heads share a key head, which Mamba calls a group; its B, C and x are keys, queries and values.
    """

    layers: tuple[int, ...]
    kind: Literal["mamba", "delta"]
    """With `delta`, queries and keys have length 1, and a token adds only what the state does not yet hold."""
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    conv_width: int
    conv_bias: bool = False
    grouped_projection: bool = False
    """The files hold each key head's rows of the input projection together, as Qwen3-Next's do."""

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.heads * self.value_size

    @property
    def conv_channels(self) -> int:
        """Queries, keys and values go through the convolution, in this order."""
        return 2 * self.keys + self.values

    @property
    def projection_size(self) -> int:
        """The convolution's inputs, the output's gate, and each head's time step and, in a delta net, its beta."""
        return self.conv_channels + self.values + self.heads * (2 if self.kind == "delta" else 1)

    @property
    def state_size(self) -> int:
        """The numbers that a sequence keeps for one layer: its heads' states, and the convolution's last inputs."""
        return self.key_size * self.values + (self.conv_width - 1) * self.conv_channels

    @property
    def multiply_adds(self) -> int:
        """For one token in one layer: it writes to the state and reads it, and in a delta net reads it first too."""
        return (3 if self.kind == "delta" else 2) * self.key_size * self.values + self.conv_width * self.conv_channels

    def shard(self, tp: int) -> "Recurrent":
        """Returns the shape of one TP rank's heads."""
        return replace(self, heads=self.heads // tp, key_heads=self.key_heads // tp)


@dataclass(frozen=True)
class AttentionShape:
    """The heads that one rank has in an attention layer, as its KV cache holds them."""

    heads: int
    kv_heads: int
    head_size: int
    planes: int = 2
    """Keys and values, or MLA's one latent vector."""

    @property
    def cached_numbers(self) -> int:
        """For one token."""
        return self.planes * self.kv_heads * self.head_size


@dataclass(frozen=True)
class TensorNames:
    """Where the names in a model's files differ from Llama's."""

    prefix: str = "model."
    other_prefix: str | None = None
    """What transformers may write in place of `prefix`, and is read as that."""
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    carried: tuple[str, ...] = ()
    """The prefixes of tensors that are not trained, and that an export copies from the starting model."""

    @property
    def is_wrapped(self) -> bool:
        """Whether the language model is a part of a larger one."""
        return self.prefix.count(".") > 1

    @property
    def embedding_weight(self) -> str:
        return f"{self.prefix}{self.embedding}.weight"


@dataclass(frozen=True)
class Architecture:
    """All that the planner and the workers know of a model. Nothing branches on the name of its family."""

    family: str
    transformers_type: str
    """The model type whose config class in transformers gives the RoPE frequencies."""
    layers: int
    hidden_size: int
    mlp_size: int
    """0 if no layer has a plain MLP."""
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    tied_head: bool
    norm_epsilon: float
    max_length: int
    qkv_bias: bool = False
    other_biases: bool = False
    """Attention's output, the MLPs, the routers and the experts all have biases."""
    qk_norm: bool = False
    zero_centered_norms: bool = False
    """A norm multiplies by 1 plus its weight."""
    output_gate: bool = False
    """Attention's output is scaled by a sigmoid, whose inputs follow each head's query in `q_proj`."""
    rope_share: float = 1.0
    """The share of a head, from its start, that RoPE turns."""
    rope_theta: float | None = None
    """Set if the config states it and scales nothing. Otherwise the frequencies come from transformers."""
    gated_mlp: bool = True
    """MLPs and experts are SwiGLU. If false, they have a squared ReLU and no gate."""
    sinks: bool = False
    attention_scale: float | None = None
    """What the scores are multiplied by, if not by one over the root of the head size."""
    attention_soft_cap: float | None = None
    """If set, a score becomes `cap * tanh(score / cap)`."""
    sliding_window: int | None = None
    windowed_layers: tuple[int, ...] = ()
    experts: Experts | None = None
    latent: Latent | None = None
    recurrent: Recurrent | None = None
    single_blocks: tuple[Block, ...] | None = None
    """Each layer's block, where a layer has only one, whose tensors are under `mixer` and `norm`."""
    names: TensorNames = TensorNames()
    fp8_block: tuple[int, int] | None = None
    """The height and width of the blocks that share a scale, if the stored weights are FP8."""
    stores_mtp_layer: bool = False
    """The files may hold one more layer, or tensors under `mtp`, for multi-token prediction. They are not read."""
    score_head: ScoreHead | None = None
    """Set if the model gives a score, and no logits."""

    @property
    def head_rows(self) -> int:
        return 1 if self.score_head else self.vocab_size

    @cached_property
    def blocks(self) -> tuple[tuple[Block, ...], ...]:
        """Each layer's blocks."""
        if self.single_blocks:
            return tuple((block,) for block in self.single_blocks)
        recurrent_layers = self.recurrent.layers if self.recurrent else ()
        return tuple(
            (
                Block.RECURRENT if layer in recurrent_layers else Block.ATTENTION,
                Block.EXPERTS if self.has_experts(layer) else Block.MLP,
            )
            for layer in range(self.layers)
        )

    @property
    def blocks_per_layer(self) -> int:
        return 1 if self.single_blocks else 2

    def layers_with(self, block: Block, among: Iterable[int] | None = None) -> list[int]:
        layers = range(self.layers) if among is None else among
        return [layer for layer in layers if block in self.blocks[layer]]

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    @property
    def qkv_size(self) -> int:
        """With the output gate, if there is one."""
        return ((2 if self.output_gate else 1) * self.heads + 2 * self.kv_heads) * self.head_size

    @property
    def rope_needs_transformers(self) -> bool:
        return self.rope_share > 0 and self.rope_theta is None

    @property
    def mlp_matrices(self) -> int:
        return 3 if self.gated_mlp else 2

    def attention_shape(self, layer: int, tp: int) -> AttentionShape:
        if self.latent:
            return AttentionShape(self.heads // tp, 1, self.latent.rank + self.latent.rope_size, planes=1)
        return AttentionShape(self.heads // tp, max(1, self.kv_heads // tp), self.head_size)

    def dense_parameters(self, layer: int, tp: int = 1) -> int:
        """Returns a rank's number of parameters in a layer's matrices, without routed experts, norms and biases."""
        return sum(self._block_parameters(block, tp) for block in self.blocks[layer])

    def _block_parameters(self, block: Block, tp: int) -> int:
        hidden = self.hidden_size
        if block is Block.MLP:
            return self.mlp_matrices * hidden * self.mlp_size // tp
        if block is Block.EXPERTS:
            assert self.experts
            return hidden * self.experts.count + self.mlp_matrices * hidden * self.experts.shared_size // tp
        if block is Block.RECURRENT:
            assert self.recurrent
            return hidden * (self.recurrent.projection_size + self.recurrent.values) // tp
        latent = self.latent
        if not latent:
            return hidden * (self.qkv_size + self.heads * self.head_size) // tp
        replicated = hidden * ((latent.query_rank or 0) + latent.rank + latent.rope_size)
        query = (latent.query_rank or hidden) * self.head_size
        key_and_value = latent.rank * (self.head_size - latent.rope_size + latent.value_size)
        return replicated + self.heads * (query + key_and_value + latent.value_size * hidden) // tp

    def expert_parameters(self, layer: int) -> int:
        """Returns the number of parameters in all of a layer's routed experts."""
        if not (self.experts and self.has_experts(layer)):
            return 0
        return self.mlp_matrices * self.hidden_size * self.experts.size * self.experts.count

    @property
    def active_parameters(self) -> int:
        """The number of parameters in the layers' matrices that one token passes through."""
        share = self.experts.top_k / self.experts.count if self.experts else 0
        return sum(
            self.dense_parameters(layer) + int(share * self.expert_parameters(layer)) for layer in range(self.layers)
        )

    @property
    def parameters(self) -> int:
        layers = sum(self.dense_parameters(layer) + self.expert_parameters(layer) for layer in range(self.layers))
        return layers + self.hidden_size * (self.vocab_size + (0 if self.tied_head else self.head_rows))
