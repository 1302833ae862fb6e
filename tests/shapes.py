"""The configs of the models that recipes name, as far as they decide a plan."""

import json

from tests.data.fixtures import save_model

KEYS = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
]


def config(family, sizes, length, **more):
    return {"model_type": family, **dict(zip(KEYS, sizes, strict=True)), "max_position_embeddings": length, **more}


QWEN3_MOE = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
QWEN3_5 = {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
QWEN3_5_EXPERTS = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
QWEN3_5_EXPERTS |= {"shared_expert_intermediate_size": 512}
NANO_V2 = {"hybrid_override_pattern": "M-M-M-M*-" * 6 + "M-M-M-M-", "mamba_num_heads": 128, "mamba_head_dim": 80}
GEMMA3 = {"head_dim": 128, "query_pre_attn_scalar": 168, "sliding_window": 1024}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
SHAPES = {
    "nvidia/NVIDIA-Nemotron-Nano-12B-v2": config("nemotron_h", (131072, 5120, 20480, 62, 40, 8), 131072, **NANO_V2),
    "Qwen/Qwen3.5-9B-Base": {
        "model_type": "qwen3_5",
        "text_config": config("qwen3_5_text", (248320, 4096, 12288, 32, 16, 4), 262144, **QWEN3_5),
    },
    "Qwen/Qwen3.5-35B-A3B-Base": {
        "model_type": "qwen3_5_moe",
        "text_config": config("qwen3_5_moe_text", (248320, 2048, 0, 40, 16, 2), 262144, **QWEN3_5, **QWEN3_5_EXPERTS),
    },
    "google/gemma-3-27b-it": {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": config("gemma3_text", (262208, 5376, 21504, 62, 32, 16), 131072, **GEMMA3),
    },
    "zai-org/GLM-4.7-Flash": config("glm4_moe_lite", (154880, 2048, 10240, 47, 20, 20), 202752),
    "HuggingFaceTB/SmolLM2-135M-Instruct": config(
        "llama", (49152, 576, 1536, 30, 9, 3), 8192, tie_word_embeddings=True
    ),
    "Qwen/Qwen2.5-1.5B-Instruct": config("qwen2", (151936, 1536, 8960, 28, 12, 2), 32768, tie_word_embeddings=True),
    "Qwen/Qwen3-8B": config("qwen3", (151936, 4096, 12288, 36, 32, 8), 40960),
    "meta-llama/Llama-3.1-8B-Instruct": config("llama", (128256, 4096, 14336, 32, 32, 8), 131072),
    "Qwen/Qwen3-30B-A3B": config(
        "qwen3_moe", (151936, 2048, 6144, 48, 32, 4), 40960, moe_intermediate_size=768, **QWEN3_MOE
    ),
    "Qwen/Qwen3-235B-A22B": config(
        "qwen3_moe", (151936, 4096, 12288, 94, 64, 4), 40960, moe_intermediate_size=1536, **QWEN3_MOE
    ),
    "openai/gpt-oss-20b": config(
        "gpt_oss",
        (201088, 2880, 2880, 24, 64, 8),
        131072,
        num_local_experts=32,
        quantization_config={"quant_method": "mxfp4"},
    ),
    "deepseek-ai/DeepSeek-V3": config(
        "deepseek_v3",
        (129280, 7168, 18432, 61, 128, 128),
        163840,
        **{"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048},
        **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
        quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]},
    ),
}


def save_shape(name, folder):
    """Writes a model folder with the real model's config, a tiny tokenizer and no weights."""
    save_model(folder)
    (folder / "config.json").write_text(json.dumps(SHAPES[name]))
    return folder
