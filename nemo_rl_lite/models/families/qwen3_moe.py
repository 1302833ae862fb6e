"""Qwen3-MoE: Qwen3's attention, and experts chosen by a softmax."""

from dataclasses import replace

from nemo_rl_lite.models.architecture import Architecture, Experts
from nemo_rl_lite.models.family import Config, Family, with_sliding_window


def sparse_layers(config: Config, model: Architecture) -> tuple[int, ...]:
    step = config["decoder_sparse_step"]
    dense_layers = config.get("mlp_only_layers") or ()
    return tuple(layer for layer in range(step - 1, model.layers, step) if layer not in dense_layers)


def parse_config(config: Config, model: Architecture) -> Architecture:
    experts = Experts(
        layers=sparse_layers(config, model),
        count=config.get("num_local_experts") or config["num_experts"],
        top_k=config["num_experts_per_tok"],
        size=config["moe_intermediate_size"],
        normalized=config["norm_topk_prob"],
    )
    if config.get("use_sliding_window"):
        model = with_sliding_window(config, model, range(model.layers))
    return replace(model, qk_norm=True, experts=experts)


FAMILY = Family(
    model_type="qwen3_moe",
    classifier="Qwen3MoeForSequenceClassification",
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "decoder_sparse_step": 1,
        "norm_topk_prob": False,
    },
    parse_config=parse_config,
)
