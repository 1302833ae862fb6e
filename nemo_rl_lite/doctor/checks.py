"""What is checked, on which models, and the setting that turns each path off."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from nemo_rl_lite.config.policy import KernelsConfig

KERNELS = "policy.kernels"
MEGATRON = "policy.megatron_cfg"
DTENSOR = "policy.dtensor_cfg"
COLOCATED = "policy.generation.colocated"
WITH_EXPERTS = ("qwen3_moe", "deepseek_v3", "gpt_oss")
PLAIN = {f"{KERNELS}.{name}": False for name in KernelsConfig.model_fields}


@dataclass(frozen=True)
class Limits:
    """The largest differences that pass: a few times what rounding alone gives.

    A wrong kernel is off by the size of the numbers themselves.
    """

    logprobs: float = 0.03
    """The mean difference."""
    gradients: float = 0.08
    """The difference's norm over the gradient's, in the worst tensor."""
    sampler: float = 0.05
    """The mean difference between the sampler's log-probs and the trainer's."""
    tokens: float = 1.0
    """The share of sampled tokens that differ. Rounding changes samples, so only the head is held to this."""


@dataclass(frozen=True)
class Check:
    """One line of the report: a fast path or a feature, and how to run it."""

    name: str
    off: str
    """The override that avoids this path."""
    kernels: tuple[str, ...] | None = None
    """The only kernels that are on. None stands for all that have passed their own check."""
    models: tuple[str, ...] = ("qwen3",)
    settings: Mapping[str, Any] = field(default_factory=dict)
    for_both: Mapping[str, Any] = field(default_factory=dict)
    """Settings that the plain run gets too."""
    for_plain: Mapping[str, Any] = field(default_factory=dict)
    """Settings that only the plain run gets."""
    ranks: int = 1
    limits: Limits = Limits()
    needs: Literal["nothing", "a GPU", "Transformer Engine", "FP8", "flash-linear-attention"] = "a GPU"
    relies_on: tuple[str, ...] = ()
    """Kernels without which there is nothing to check."""
    kind: Literal["compare", "resume", "ray", "transfer"] = "compare"

    @property
    def plain_settings(self) -> dict[str, Any]:
        return {**self.for_both, **self.for_plain}


def _kernel(name: str, key: str, *with_these: str, **rest: Any) -> Check:
    return Check(name, f"{KERNELS}.{key}=false", (key, *with_these), relies_on=(key,), **rest)


def _parallel(name: str, key: str, more: Mapping[str, Any] | None = None, **rest: Any) -> Check:
    settings = {f"{MEGATRON}.{key}": 2, **(more or {})}
    return Check(f"NCCL, {name}", f"{MEGATRON}.{key}=1", settings=settings, ranks=2, **rest)


def _on_dtensor(name: str, key: str, on: object, off: str, **rest: Any) -> Check:
    """The plain run has the model's own attention."""
    settings = {f"{DTENSOR}.{key}": on}
    for_plain = {f"{DTENSOR}.span_attention": False}
    rest = {"models": ("gemma3_text",), **rest}
    return Check(f"DTensor, {name}", f"{DTENSOR}.{key}={off}", settings=settings, for_plain=for_plain, **rest)


def _weight_transfer(name: str, trainers: Mapping[str, Any], **rest: Any) -> Check:
    """Two ranks train and one samples. The buckets are small, so that a tiny model takes several."""
    apart = {"enabled": False, "resources.gpus_per_node": 1, "weight_bucket_mib": 0.25}
    settings = {f"{COLOCATED}.{key}": value for key, value in apart.items()} | dict(trainers)
    return Check(name, f"{COLOCATED}.enabled=true", settings=settings, ranks=3, kind="transfer", **rest)


OF_TRANSFORMERS = ("gemma2", "gemma3_text", "gemma4_text", "mixtral")
"""Soft caps; a sliding window; heads of two sizes; stacked experts."""
ATTENTIONS = ("qwen3", "deepseek_v3", "gpt_oss")
"""Grouped queries; latent attention; a sliding window with sinks."""
HYBRIDS = ("qwen3_5_text", "nemotron_h")
"""Gated delta nets, and RoPE on a part of each head; Mamba-2, and no RoPE."""
KERNEL_CHECKS = (
    _kernel("FlashAttention, forward and backward", "flash_attention", models=ATTENTIONS + HYBRIDS),
    _kernel("RoPE, activation and merge kernels", "fused_layers", models=(*ATTENTIONS, "qwen3_5_text")),
    _kernel(
        "The head: log-probs, gradient, choice",
        "fused_head",
        for_both={
            "policy.generation.top_k": 200,
            "policy.generation.top_p": 0.95,
            "policy.generation.temperature": 0.8,
        },
        limits=Limits(tokens=0.1),
    ),
    _kernel("Paged attention", "paged_attention", models=ATTENTIONS + HYBRIDS),
    _kernel(
        "Recurrent layers, forward and backward",
        "flash_linear_attention",
        models=HYBRIDS,
        needs="flash-linear-attention",
    ),
    _kernel("Experts, grouped", "grouped_gemm", models=WITH_EXPERTS),
    _kernel(
        "Transformer Engine's layers", "transformer_engine", models=("qwen3", *HYBRIDS), needs="Transformer Engine"
    ),
    _kernel(
        "cuDNN's attention", "cudnn_attention", "transformer_engine", "flash_attention", needs="Transformer Engine"
    ),
)
"""Each has only its own path on, so that a failure names the culprit."""
INTEGRATION_CHECKS = (
    Check(
        "The sampler in CUDA graphs",
        f"{KERNELS}.cuda_graphs=false",
        models=("qwen3", *WITH_EXPERTS, *HYBRIDS),
        relies_on=("paged_attention", "fused_head"),
    ),
    Check(
        "FP8",
        f"{MEGATRON}.fp8_cfg.enabled=false",
        models=("qwen3", "qwen3_moe"),
        settings={f"{MEGATRON}.fp8_cfg.enabled": True},
        limits=Limits(logprobs=0.15, gradients=0.4, sampler=0.2),
        needs="FP8",
        relies_on=("transformer_engine", "grouped_gemm"),
    ),
    Check("NCCL, data parallel", "cluster.gpus_per_node=1", ranks=2),
    _parallel("tensor parallel", "tensor_model_parallel_size", {f"{MEGATRON}.sequence_parallel": True}),
    _parallel("context parallel", "context_parallel_size", models=("qwen3", "qwen3_5_text")),
    _parallel("pipeline parallel", "pipeline_model_parallel_size", models=("qwen3", "qwen3_5_text")),
    _parallel("expert parallel", "expert_model_parallel_size", models=("qwen3_moe",)),
    Check(
        "DTensor, against Megatron", f"{DTENSOR}.enabled=false", settings={f"{DTENSOR}.enabled": True}, needs="nothing"
    ),
    _on_dtensor("span attention and graphs", "span_attention", True, "false", models=OF_TRANSFORMERS),
    _on_dtensor("CPU offload", "cpu_offload", True, "false"),
    _on_dtensor("tensor parallel", "tensor_parallel_size", 2, "1", ranks=2),
    _on_dtensor("FSDP, context parallel", "context_parallel_size", 2, "1", ranks=2),
    _weight_transfer("Weight transfer to samplers", {f"{MEGATRON}.tensor_model_parallel_size": 2}, needs="nothing"),
    _weight_transfer("Weight transfer, experts", {f"{MEGATRON}.expert_model_parallel_size": 2}, models=("qwen3_moe",)),
    _weight_transfer("DTensor, weight transfer", {f"{DTENSOR}.enabled": True}),
    Check("Save and resume", "checkpointing.enabled=false", needs="nothing", kind="resume"),
    Check(
        "DTensor, save and resume",
        "checkpointing.enabled=false",
        settings={f"{DTENSOR}.enabled": True},
        needs="nothing",
        kind="resume",
    ),
    Check(
        "Moments in host memory, save and resume",
        "policy.optimizer.optimizer_cpu_offload=false",
        settings={"policy.optimizer.optimizer_cpu_offload": True},
        kind="resume",
    ),
    Check("A worker on Ray", "", needs="nothing", kind="ray"),
)
"""These run as training would."""
