"""A model's shape. `families` reads it from `config.json`."""

from dataclasses import dataclass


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
    clamp: float | None = None
    """If set, the activation is gpt-oss's SwiGLU, clamped to this."""
    router_name: str = "gate"
    stacked: bool = False
    """The files hold a layer's experts in one tensor. See `stacked_experts`."""


@dataclass(frozen=True)
class Latent:
    """The shape of MLA: keys and values come from one short vector a token, and only the end of a head is rotated."""

    query_rank: int | None
    rank: int
    rope_size: int
    value_size: int
    interleaved: bool


@dataclass(frozen=True)
class Architecture:
    """All that the planner and the workers know of a model. Nothing branches on the name of its family."""

    family: str
    transformers_type: str
    """The model type whose config class in transformers gives the RoPE frequencies."""
    layers: int
    hidden_size: int
    mlp_size: int
    """0 if every layer has experts."""
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    tied_head: bool
    norm_epsilon: float
    max_length: int
    qkv_bias: bool = False
    other_biases: bool = False
    qk_norm: bool = False
    sinks: bool = False
    sliding_window: int | None = None
    windowed_layers: tuple[int, ...] = ()
    experts: Experts | None = None
    latent: Latent | None = None
    fp8_block: tuple[int, int] | None = None
    """The height and width of the blocks that share a scale, if the stored weights are FP8."""
    stores_mtp_layer: bool = False
    """The files may hold one more layer, for multi-token prediction, which is not read."""

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    def cache_shape(self, tp: int) -> tuple[int, int, int]:
        """Returns the shape of a token in one layer of a rank's KV cache: [2, or 1 for MLA, heads, head size]."""
        if self.latent:
            return 1, 1, self.latent.rank + self.latent.rope_size
        return 2, max(1, self.kv_heads // tp), self.head_size

    def dense_parameters(self, layer: int, tp: int = 1) -> int:
        """Returns a rank's number of parameters in a layer's matrices, without routed experts, norms and biases."""
        hidden = self.hidden_size
        latent = self.latent
        if latent:
            replicated = hidden * ((latent.query_rank or 0) + latent.rank + latent.rope_size)
            query = (latent.query_rank or hidden) * self.head_size
            key_and_value = latent.rank * (self.head_size - latent.rope_size + latent.value_size)
            sharded = self.heads * (query + key_and_value + latent.value_size * hidden)
        else:
            replicated = 0
            sharded = hidden * (self.qkv_size + self.heads * self.head_size)
        if self.experts and self.has_experts(layer):
            replicated += hidden * self.experts.count
            sharded += 3 * hidden * self.experts.shared_size
        else:
            sharded += 3 * hidden * self.mlp_size
        return replicated + sharded // tp

    def expert_parameters(self, layer: int) -> int:
        """Returns the number of parameters in all of a layer's routed experts."""
        experts = self.experts
        return 3 * self.hidden_size * experts.size * experts.count if experts and self.has_experts(layer) else 0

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
        return layers + self.vocab_size * self.hidden_size * (1 if self.tied_head else 2)
