"""A model's shape. `families` reads it from `config.json`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Experts:
    layers: tuple[int, ...]
    """Those that have experts in place of one MLP."""
    count: int
    top_k: int
    size: int
    normalized: bool = True
    """The chosen experts' weights add up to 1, before `scale`."""
    scale: float = 1.0
    groups: tuple[int, int] | None = None
    """How many there are, and from how many a token may choose. Scores are then sigmoids, chosen with a bias."""
    shared_size: int = 0
    clamp: float | None = None
    """gpt-oss's SwiGLU, which is clamped to this."""
    router_name: str = "gate"


@dataclass(frozen=True)
class Latent:
    """Keys and values come from one short vector for each token. Only the end of a head is rotated."""

    query_rank: int | None
    rank: int
    rope_size: int
    value_size: int
    interleaved: bool


@dataclass(frozen=True)
class Architecture:
    family: str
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
    """Of stored weights that have one scale for each block."""

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    def cache_shape(self, tp: int) -> tuple[int, int, int]:
        """What a rank caches of one token in one layer: keys and values, or one vector for both; heads; their size."""
        if self.latent:
            return 1, 1, self.latent.rank + self.latent.rope_size
        return 2, max(1, self.kv_heads // tp), self.head_size

    def dense_parameters(self, layer: int, tp: int = 1) -> int:
        """A rank's, in a layer's matrices but for its routed experts. Norms and biases are too small to count."""
        hidden, whole, split = self.hidden_size, 0, self.hidden_size * (self.qkv_size + self.heads * self.head_size)
        if latent := self.latent:
            whole = hidden * ((latent.query_rank or 0) + latent.rank + latent.rope_size)
            expanded = latent.rank * (self.head_size - latent.rope_size + latent.value_size)
            split = self.heads * (
                (latent.query_rank or hidden) * self.head_size + expanded + latent.value_size * hidden
            )
        if self.experts and self.has_experts(layer):
            return whole + hidden * self.experts.count + (split + 3 * hidden * self.experts.shared_size) // tp
        return whole + (split + 3 * hidden * self.mlp_size) // tp

    def expert_parameters(self, layer: int) -> int:
        """In all of a layer's routed experts."""
        experts = self.experts
        return 3 * self.hidden_size * experts.size * experts.count if experts and self.has_experts(layer) else 0

    @property
    def active_parameters(self) -> int:
        """In the layers' matrices that one token passes through."""
        share = self.experts.top_k / self.experts.count if self.experts else 0
        return sum(self.dense_parameters(at) + int(share * self.expert_parameters(at)) for at in range(self.layers))

    @property
    def parameters(self) -> int:
        layers = sum(self.dense_parameters(at) + self.expert_parameters(at) for at in range(self.layers))
        return layers + self.vocab_size * self.hidden_size * (1 if self.tied_head else 2)
