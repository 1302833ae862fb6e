"""Qwen3-MoE: Qwen3's attention, and experts chosen by a softmax."""

from typing import Any

from nemo_rl_lite.models.architecture import Experts
from nemo_rl_lite.models.families.dense import windows

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "decoder_sparse_step": 1,
    "norm_topk_prob": False,
}


def parse_config(config: dict[str, Any]) -> dict[str, Any]:
    layers, step = range(config["num_hidden_layers"]), config["decoder_sparse_step"]
    experts = Experts(
        layers=tuple(at for at in layers[step - 1 :: step] if at not in (config.get("mlp_only_layers") or ())),
        count=config.get("num_local_experts") or config["num_experts"],
        top_k=config["num_experts_per_tok"],
        size=config["moe_intermediate_size"],
        normalized=config["norm_topk_prob"],
    )
    return {"qk_norm": True, "experts": experts} | (windows(config, layers) if config.get("use_sliding_window") else {})
