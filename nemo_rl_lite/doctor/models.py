"""Tiny random models, with heads as wide as real ones' so that the same kernels run."""

from pathlib import Path
from typing import Any

VOCAB = 1000
MAX_LENGTH = 1024
COMMON = {
    "vocab_size": VOCAB,
    "max_position_embeddings": MAX_LENGTH,
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}
LATENT = {"q_lora_rank": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
WINDOWED = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3": {"head_dim": 128},
    "qwen3_moe": {"head_dim": 128, "num_experts": 8, "norm_topk_prob": True},
    "deepseek_v3": LATENT
    | {"num_key_value_heads": 4, "n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1},
    "gpt_oss": {"head_dim": 64, "num_local_experts": 8, "intermediate_size": 128, "sliding_window": 40},
    "qwen3_5_text": {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "nemotron_h": {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3, "mamba_num_heads": 8, "n_groups": 2},
    "gemma2": {"head_dim": 128, "sliding_window": 40, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma3_text": WINDOWED | {"head_dim": 128},
    "gemma4_text": WINDOWED | {"head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 0},
    "mixtral": {"head_dim": 128, "num_local_experts": 2},  # each token takes both, so rounding chooses no others
}
ZERO_CENTERED = ("qwen3_5_text", "gemma2", "gemma3_text")
"""Their norms multiply by 1 plus the weight, except within a recurrent layer."""
UNSCALED_ATTENTION = ("gemma4_text",)
"""Their queries' norms must keep the scores small."""


def save_models(families: list[str], folder: Path) -> None:
    """Saves a model of each family to a subfolder of that name."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    for family in families:
        config = AutoConfig.for_model(family, **(COMMON | SHAPES[family]), pad_token_id=None, eos_token_id=1)
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        for name, parameter in model.named_parameters():  # large enough that every part shows in the logits
            is_zero_centered = family in ZERO_CENTERED and "linear_attn" not in name
            mean = 1.0 if "norm" in name and not is_zero_centered else 0.0
            if family in UNSCALED_ATTENTION and name.endswith("q_norm.weight"):
                mean = len(parameter) ** -0.5
            if name.endswith("A_log"):
                mean = -3.0  # so that a state lasts for tens of tokens
            parameter.data.normal_(mean, std=0.8 * parameter.shape[-1] ** -0.5)
        model.save_pretrained(folder / family)
