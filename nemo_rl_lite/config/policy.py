"""The settings under `policy`."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from nemo_rl_lite.config.section import Count, CountOrZero, Home, Positive, PositiveOrZero, Section


class OptimizerConfig(Section):
    """AdamW."""

    lr: PositiveOrZero = 5e-6
    """AdamW's peak learning rate."""
    min_lr: PositiveOrZero = 0.0
    """The rate at which a linear or cosine decay ends."""
    weight_decay: PositiveOrZero = 0.01
    """Decoupled weight decay."""
    decay_norms_and_biases: bool = False
    """Give norm weights and biases the weight decay too, as a plain `torch.optim.AdamW` does."""
    adam_beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """Decay of AdamW's mean gradient."""
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """Decay of AdamW's mean squared gradient."""
    adam_eps: Positive = 1e-8
    """Added to AdamW's denominator."""
    optimizer_cpu_offload: bool = False
    """On Megatron: keep AdamW's two moments in host memory, and bring them to the device in pieces for each update."""


class SchedulerConfig(Section):
    """The learning rate's warm-up and decay."""

    lr_decay_style: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls from the end of the warm-up to the last step."""
    lr_warmup_iters: CountOrZero = 0
    """Steps over which the rate rises to `lr`."""
    lr_warmup_init: PositiveOrZero | None = None
    """The first step's rate, from which it reaches `lr` one step after the warm-up. Unset: it rises from one part in
    `lr_warmup_iters`, and reaches `lr` in the warm-up's last step."""
    lr_decay_iters: Count | None = None
    """The last step of the decay. Unset: the run's last."""


class Fp8Config(Section):
    """FP8 training."""

    enabled: bool = False
    """Train with FP8 matrix multiplies. Needs Transformer Engine. Sampling stays in bfloat16."""
    fp8_recipe: Literal["tensorwise", "delayed", "blockwise", "mxfp8"] = "tensorwise"
    """Transformer Engine's scaling recipe."""


class PeftConfig(Section):
    """LoRA."""

    enabled: bool = False
    """Train LoRA adapters on every projection of attention, the MLPs and the experts, and nothing else. On the DTensor
    backend, stacked experts get none."""
    dim: Count = 8
    """The adapters' rank."""
    alpha: Positive = 32.0
    """The adapters' scale is `alpha / dim`."""
    lora_A_init_method: Literal["kaiming", "xavier"] = "kaiming"
    """How matrix A starts: uniform as in peft, or normal with Xavier's variance. B starts at 0."""


class DataParallelConfig(Section):
    """The overlap of data-parallel communication with compute."""

    overlap_grad_reduce: bool = True
    """Reduce gradients during the last backward pass."""
    overlap_param_gather: bool = False
    """Gather updated weights during the next forward pass. Needs `overlap_grad_reduce`."""


class MegatronConfig(Section):
    """The parallel layout, and how Megatron trains in it."""

    tensor_model_parallel_size: Count = 1
    """TP: ranks that share each weight matrix."""
    context_parallel_size: Count = 1
    """CP: ranks that share each sequence."""
    pipeline_model_parallel_size: Count = 1
    """PP: ranks that share the layers."""
    expert_model_parallel_size: Count = 1
    """EP: ranks of a pipeline stage that share its experts."""
    sequence_parallel: bool = False
    """SP: TP ranks also share the tokens between the matrix multiplies."""
    activation_checkpointing: bool = False
    """Compute activations again in the backward pass: far less memory for a third more compute."""
    freeze_moe_router: bool | Literal["if_any"] = False
    """Do not train the routers. `true` is refused for a model without experts, and `if_any` is not."""
    moe_aux_loss_coeff: PositiveOrZero = 0.0
    """Weight of each expert layer's load-balancing loss, which is taken within each sample."""
    fp8_cfg: Fp8Config = Fp8Config()
    peft: PeftConfig = PeftConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    scheduler: SchedulerConfig = SchedulerConfig()
    distributed_data_parallel_config: DataParallelConfig = DataParallelConfig()


class DTensorConfig(Section):
    """The backend that trains transformers' own modules with PyTorch's FSDP2, and its parallel layout."""

    enabled: bool | None = None
    """Train on the DTensor backend. Unset: only if Megatron's does not support the model."""
    tensor_parallel_size: Count = 1
    """TP: ranks that share each weight matrix, as the model's own plan in transformers says."""
    context_parallel_size: Count = 1
    """CP: ranks that share each sequence."""
    sequence_parallel: bool = False
    """SP: TP ranks also share the tokens outside attention and the MLPs."""
    activation_checkpointing: bool = False
    """Compute activations again in the backward pass: far less memory for a third more compute."""
    cpu_offload: bool = False
    """Keep the master weights, the gradients and the optimizer in host memory, and update them there."""
    span_attention: bool = True
    """Pack samples, share prompts and sample from paged keys, where the model passes the probe. If false, each sample
    is a row of its own, with the model's own attention and cache."""


class TokenizerConfig(Section):
    """The tokenizer and its chat template."""

    name: Home | None = None
    """A folder or a Hub id, which may end in `@revision`. Unset: the model's."""
    rebuild: bool = False
    """Tokenise as transformers' class for the model does, and not as its `tokenizer.json`, unless that loses text."""
    chat_template: str | None = None
    """A Jinja file, the template's text, or `none` for raw prompts. Unset: the tokenizer's."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the template, such as `enable_thinking`."""


class SamplerResourcesConfig(Section):
    """The samplers' share of the cluster: whole nodes, or else a part of every node. The rest trains."""

    gpus_per_node: Count | None = None
    """The workers that sample on each of the samplers' nodes. Unset: all."""
    num_nodes: Count | None = None
    """The nodes that have samplers. Unset: all."""


class ColocatedConfig(Section):
    """Whether the trainers also sample."""

    enabled: bool = True
    """Sample on the trainers' own weights. If false, samplers get workers of their own, and the weights are sent."""
    resources: SamplerResourcesConfig = SamplerResourcesConfig()
    weight_bucket_mib: Positive = 256.0
    """The most that a worker sends or receives at once in a weight update."""


class GenerationConfig(Section):
    """How completions are sampled."""

    max_new_tokens: Count | None = None
    """The longest completion. Unset, or as large as `max_total_sequence_length`: what the prompt leaves of that."""
    temperature: Positive = 1.0
    """Divides the logits, in sampling and in training alike. For greedy sampling set `top_k=1`."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the likeliest tokens that hold this much probability."""
    top_k: Count | None = None
    """Sample among this many of the likeliest tokens. Applied before `top_p`."""
    stop_strings: list[Annotated[str, Field(min_length=1)]] | None = None
    """A completion ends with the token that completes one of these."""
    stop_token_ids: list[CountOrZero] | None = None
    """Tokens that end a completion, beside those that the model and its template end a turn with."""
    val_temperature: Positive | None = None
    """The temperature in validation. Unset: as in training."""
    val_top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """The same for `top_p`."""
    val_top_k: CountOrZero | None = None
    """The same for `top_k`, with 0 for no limit."""
    kv_cache_tokens: Count | None = None
    """Tokens in each worker's KV cache. Unset: from the model, the layout and the device's total memory."""
    recurrent_states: Annotated[int, Field(ge=2)] | None = None
    """With recurrent layers: the states that each worker holds, one for each sequence and one for each prompt. Unset:
    as for `kv_cache_tokens`."""
    balance_replicas: bool = True
    """When a step has more samples than the replicas can decode at once, each takes more as it becomes free. If false,
    and always with EP, each gets a fixed share, so that even the rounding is the same in every run."""
    colocated: ColocatedConfig = ColocatedConfig()
    tensor_parallel_size: Count = 1
    """With samplers apart: their TP."""
    pipeline_parallel_size: Count = 1
    """With samplers apart: their PP."""
    expert_parallel_size: Count = 1
    """With samplers apart: their EP."""


class SequencePackingConfig(Section):
    """The size of a packed microbatch."""

    train_mb_tokens: Count | None = None
    """Padded tokens in a microbatch, over all its CP and TP ranks. A longer row gets a microbatch to itself.
    Unset: from the model, the layout and the device's total memory."""


class RouterReplayConfig(Section):
    """Routing replay for models with experts."""

    enabled: bool = False
    """GRPO with experts: the trainer sends each token to the experts that the sampler chose for it."""


class KernelsConfig(Section):
    """The fast paths. Each has a plain one that takes over when it is off. A CPU has only `flash_attention`."""

    transformer_engine: bool = True
    """Build the layers from Transformer Engine's, where it is installed and the precision is bfloat16."""
    cudnn_attention: bool = True
    """With Transformer Engine and `flash_attention`: cuDNN's attention, where no prompt is shared and CP is 1."""
    flash_attention: bool = True
    """FlashAttention on CPU, and on a GPU for training and prompts in bfloat16. If false, matrix multiplies."""
    fused_layers: bool = True
    """Triton kernels for RoPE, the MLP's activation, and merging attention over a shared prompt."""
    fused_head: bool = True
    """Triton kernels for log-probs, their gradient and the choice of a token."""
    paged_attention: bool = True
    """Triton kernels for the sampler's attention and recurrent layers."""
    flash_linear_attention: bool = True
    """flash-linear-attention's kernels for recurrent layers, where it is installed and the precision is bfloat16."""
    grouped_gemm: bool = True
    """One matrix multiply for all of a rank's experts. If false, one for each."""
    cuda_graphs: bool = True
    """Run each decode step as a CUDA graph. Needs `fused_head`, `paged_attention` and, with experts, `grouped_gemm`."""

    def without_triton(self) -> "KernelsConfig":
        off = ("fused_layers", "fused_head", "paged_attention", "flash_linear_attention", "grouped_gemm", "cuda_graphs")
        return self.model_copy(update=dict.fromkeys(off, False))


class PolicyConfig(Section):
    """The model that is trained."""

    model_name: Home | None = None
    """Required: a folder or a Hub id, which may end in `@revision`, of a causal language model."""
    trust_remote_code: bool = False
    """Let the DTensor backend run the Python files that come with the model."""
    precision: Literal["float32", "bfloat16"] | None = None
    """Unset: `bfloat16` with float32 master weights on GPUs, `float32` on CPU."""
    max_total_sequence_length: Annotated[int, Field(ge=2)] | None = None
    """Prompt and reply together. Longer rows are dropped and counted. Unset: 2048, or the model's limit if less."""
    make_sequence_length_divisible_by: Count | None = None
    """Every sequence is padded to a multiple of this. Unset: `(2*CP if CP > 1 else 1) * (TP if SP else 1)`.
    A given value must be a multiple of that."""
    train_global_batch_size: Count | None = None
    """Rows, pairs or samples in one update. Unset: 32, or all of a step's samples for an algorithm that samples."""
    max_grad_norm: Positive | None = 1.0
    """Clip the gradient to this norm; `null` for no clipping."""
    sequence_packing: SequencePackingConfig = SequencePackingConfig()
    # A dump leaves these three out, as `megatron_cfg` has the same values. See `aliases.py`.
    optimizer: OptimizerConfig = Field(default=OptimizerConfig(), exclude=True)
    scheduler: SchedulerConfig = Field(default=SchedulerConfig(), exclude=True)
    lora: PeftConfig = Field(default=PeftConfig(), exclude=True)
    megatron_cfg: MegatronConfig = MegatronConfig()
    dtensor_cfg: DTensorConfig = DTensorConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    generation: GenerationConfig = GenerationConfig()
    router_replay: RouterReplayConfig = RouterReplayConfig()
    kernels: KernelsConfig = KernelsConfig()

    @property
    def backend(self) -> "Backend":
        """The backend in use, once preflight has resolved `dtensor_cfg.enabled`."""
        return DTENSOR_BACKEND if self.dtensor_cfg.enabled else MEGATRON_BACKEND


@dataclass(frozen=True)
class Backend:
    """A backend's name, and the keys of the choices that both backends offer."""

    name: str
    tp: str
    cp: str
    sp: str
    recompute: str


MEGATRON_BACKEND = Backend(
    name="megatron",
    tp="policy.megatron_cfg.tensor_model_parallel_size",
    cp="policy.megatron_cfg.context_parallel_size",
    sp="policy.megatron_cfg.sequence_parallel",
    recompute="policy.megatron_cfg.activation_checkpointing",
)
DTENSOR_BACKEND = Backend(
    name="dtensor",
    tp="policy.dtensor_cfg.tensor_parallel_size",
    cp="policy.dtensor_cfg.context_parallel_size",
    sp="policy.dtensor_cfg.sequence_parallel",
    recompute="policy.dtensor_cfg.activation_checkpointing",
)
