"""The Plan: all that is decided before anything starts. `preflight.make_plan` makes it, and nothing changes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from nemo_rl_lite.config.policy import KernelsConfig
from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.models.architecture import Architecture
from nemo_rl_lite.models.classifier import Classifier
from nemo_rl_lite.models.traced import TracedModel
from nemo_rl_lite.planning.layout import Layout, Padding, Share, ceil_div, pages_for, round_up

FLOAT32_BYTES = 4
OFFLOAD_PIECE_NUMBERS = 2**24
"""Of each moment that is kept in host memory, this many numbers are on the device at once."""
GRAPH_ROWS = (8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
"""A decode step runs in the smallest graph that holds its rows, so that the long tail of a rollout is cheap."""
FLASH_HEAD_SIZES = range(8, 257, 8)
"""Those that PyTorch's FlashAttention takes on a GPU."""


@dataclass(frozen=True)
class Samplers:
    """The samplers that run apart from the trainers. Each has ranks of its own, and shares no group with another."""

    plan: "Plan"
    """That of one sampler."""
    count: int
    share: Share


@dataclass(frozen=True)
class Plan:
    """The settings, with all that was left unset resolved for the model and the hardware."""

    settings: Settings
    model_name: str
    model: Architecture
    device: Literal["cpu", "cuda"]
    device_memory: int
    """Bytes in all, not bytes free, for one worker."""
    precision: Literal["float32", "bfloat16"]
    transformer_engine: bool
    layout: Layout
    padding: Padding
    max_length: int
    batch_size: int
    """Samples in one update."""
    microbatch_tokens: int
    kv_cache_tokens: int
    state_slots: int = 0
    """How many recurrent states the sampler holds. 0 for a model without recurrent layers."""
    trains: bool = True
    """False for an evaluation, a sampler and a scorer, which need no gradients and no optimizer."""
    triton: bool = True
    """False where Triton cannot build its launchers, for lack of a C compiler."""
    has_fla: bool = False
    """Whether flash-linear-attention is installed."""
    keeps_cache: bool = False
    """Whether a GPU has room for the KV cache and the gradients at once, so that neither is freed in each step."""
    keeps_layers_gathered: bool = False
    """On the DTensor backend: whether there is room to gather each layer, and reduce its gradient, once in a step."""
    samplers: Samplers | None = None
    """None if the workers of `layout` do their own sampling."""
    other_workers: int = 0
    """The job's workers that are not in `layout`."""
    peers: int = 1
    """In a sampler's plan: how many samplers share the sampling."""
    scorers: Mapping[str, "Plan"] = field(default_factory=dict)
    """Those of a teacher and of a reward model, by the keys of their settings. They share the devices of `layout`."""
    scorer_key: str | None = None
    """In a scorer's plan: that key. Its `settings` hold the scorer's under `policy`."""

    @property
    def samples(self) -> bool:
        """Whether the workers of `layout` sample."""
        return bool(self.settings.rollout) and not self.samplers

    @property
    def is_sampler(self) -> bool:
        """Whether this is the plan of a sampler that runs apart."""
        return self.settings.samples_apart and not self.trains

    @property
    def traced(self) -> TracedModel | None:
        """The model if it runs on the DTensor backend, and otherwise None."""
        return self.model if isinstance(self.model, TracedModel) else None

    @property
    def packs(self) -> bool:
        """False where each sample is a row of its own, with the model's own attention."""
        return not (isinstance(self.model, Classifier) or (self.traced and self.traced.why_plain))

    @property
    def has_new_score_head(self) -> bool:
        return bool(self.model.score_head and not self.model.score_head.is_stored)

    @property
    def recomputes(self) -> bool:
        return self.settings.at(self.settings.policy.backend.recompute)

    @property
    def offloads_moments(self) -> bool:
        """Whether Megatron's optimizer keeps its moments off the device."""
        return self.trains and self.device == "cuda" and self.settings.policy.optimizer.optimizer_cpu_offload

    @property
    def offloads(self) -> bool:
        return self.settings.policy.dtensor_cfg.cpu_offload

    @property
    def uses_gpu_flash_attention(self) -> bool:
        sizes = {call.head_size for call in self.traced.attention} if self.traced else set()
        suits_model = sizes.issubset(FLASH_HEAD_SIZES) and not self.model.attention_soft_cap
        return suits_model and self.device == "cuda" and self.precision == "bfloat16" and self.kernels.flash_attention

    @property
    def kernels(self) -> KernelsConfig:
        """The fast paths that the workers may take."""
        allowed = self.settings.policy.kernels
        return allowed if self.triton else allowed.without_triton()

    @property
    def groups_experts_in_engine(self) -> bool:
        """Whether the routed experts are Transformer Engine's, and not our own."""
        return self.transformer_engine and self.kernels.grouped_gemm

    @property
    def uses_fla(self) -> bool:
        """In float32, its matrix multiplies would round to TF32."""
        is_possible = self.has_fla and self.device == "cuda" and self.precision == "bfloat16"
        return is_possible and self.kernels.flash_linear_attention

    @property
    def replays_routing(self) -> bool:
        return self.settings.policy.router_replay.enabled

    @property
    def uses_lora(self) -> bool:
        return self.settings.policy.lora.enabled

    @property
    def dtype_bytes(self) -> int:
        return 2 if self.precision == "bfloat16" else FLOAT32_BYTES

    @property
    def vocab_shard(self) -> int:
        """A TP rank's rows of the padded vocabulary."""
        return self.layout.padded_vocab_size(self.model.vocab_size) // self.layout.tp

    @property
    def head_shard(self) -> int:
        """A TP rank's rows of the output head."""
        return 1 if self.model.score_head else self.vocab_shard

    @property
    def total_workers(self) -> int:
        return self.layout.world_size + self.other_workers

    @property
    def workers_per_node(self) -> int:
        """Trainers and samplers together."""
        return self.total_workers // self.settings.cluster.num_nodes

    @property
    def trainer_share(self) -> Share:
        nodes = (self.samplers and self.samplers.share.first_node) or self.settings.cluster.num_nodes
        return Share(nodes, self.layout.world_size // nodes)

    @property
    def longest_row_tokens(self) -> int:
        """The longest allowed row, as a microbatch of its own. A pair stays whole, and may share little."""
        tokens = self.max_length
        if self.trains and self.settings.row_format.holds_pairs:
            tokens = 2 * round_up(tokens, self.padding.divisor) + self.padding.divisor
        return round_up(tokens, self.padding.microbatch_multiple)

    @property
    def largest_microbatch(self) -> int:
        return max(self.microbatch_tokens, self.longest_row_tokens)

    @property
    def least_microbatch(self) -> int:
        return self.largest_microbatch if self.settings.data.pad_to_max_length else 1

    @property
    def least_row(self) -> int:
        """The same for a row that is not packed."""
        return self.max_length if self.settings.data.pad_to_max_length else 1

    @property
    def keeps_reference(self) -> bool:
        return self.settings.algorithm_class.needs_reference_model(self.settings)

    @property
    def frees_gradients(self) -> bool:
        """While sampling. On CPU, getting the pages back would cost a tenth of a step."""
        return self.device == "cuda" and not self.keeps_cache

    @property
    def max_new_tokens(self) -> int:
        """In one turn; a long prompt may leave less."""
        return min(self.settings.policy.generation.max_new_tokens or self.max_length, self.max_length - 1)

    @property
    def head_chunk_tokens(self) -> int:
        """Tokens whose logits exist at once."""
        return 4096 if self.device == "cuda" else 256

    @property
    def prefill_tokens(self) -> int:
        """In one pass over prompts, unless one prompt is longer. Under PP, smaller passes keep more stages at work."""
        return self.largest_microbatch // (self.layout.cp * self.layout.pp)

    @property
    def decode_rows(self) -> int:
        """The most completions that one TP group samples at once."""
        return 1024 if self.device == "cuda" else 256

    @property
    def concurrent_sequences(self) -> int:
        """How many sequences one worker decodes at once."""
        return min(self.decode_rows, ceil_div(self.samples_under_way, self.layout.replicas * self.peers))

    def sequences_that_fit(self, mean_tokens: float, group_size: int) -> int:
        """Returns how many a replica can decode at once, if each takes so many tokens of the KV cache."""
        fitting = int(self.kv_cache_tokens / mean_tokens)
        if self.state_slots:
            fitting = min(fitting, self.state_slots * group_size // (group_size + 1))
        return max(1, min(self.decode_rows, fitting))

    @property
    def samples_under_way(self) -> int:
        """The most that are being sampled at one time."""
        rollout = self.settings.rollout
        assert rollout
        batches = 1 + rollout.lag.steps if rollout.lag and rollout.lag.in_flight else 1
        return batches * rollout.samples_per_step

    @property
    def uses_graphs(self) -> bool:
        """The plain paths make the host wait, which a graph cannot hold."""
        kernels = self.kernels
        never_waits = (
            kernels.paged_attention and kernels.fused_head and (kernels.grouped_gemm or not self.model.experts)
        )
        suits_model = self.packs and not (self.traced and self.traced.waits_for_host)
        return self.device == "cuda" and kernels.cuda_graphs and never_waits and suits_model

    def padded_decode_rows(self, rows: int) -> int:
        return next(size for size in GRAPH_ROWS if size >= rows) if self.uses_graphs else rows

    @property
    def decode_steps_per_sync(self) -> int:
        """Decode steps between two looks at which rows have ended. On a GPU each look waits for it."""
        return 16 if self.device == "cuda" else 1

    @property
    def page_table_width(self) -> int:
        """Pages for the longest row: its own tokens start on a fresh one, and its last decode steps may overshoot."""
        return pages_for(self.max_length + self.decode_steps_per_sync) + 1
