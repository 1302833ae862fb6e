"""DeepSeek-V3: latent attention, shared experts, and routing within the best groups."""

from typing import Any

from nemo_rl_lite.models.architecture import Experts, Latent

DEFAULTS = {
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "q_lora_rank": 1536,
    "rope_interleave": True,
}


def parse_config(config: dict[str, Any]) -> dict[str, Any]:
    experts = Experts(
        layers=tuple(range(config["first_k_dense_replace"], config["num_hidden_layers"])),
        count=config["n_routed_experts"],
        top_k=config["num_experts_per_tok"],
        size=config["moe_intermediate_size"],
        normalized=config["norm_topk_prob"],
        scale=config["routed_scaling_factor"],
        groups=(config["n_group"], config["topk_group"]),
        shared_size=config["n_shared_experts"] * config["moe_intermediate_size"],
    )
    latent = Latent(
        query_rank=config["q_lora_rank"],
        rank=config["kv_lora_rank"],
        rope_size=config["qk_rope_head_dim"],
        value_size=config["v_head_dim"],
        interleaved=config["rope_interleave"],
    )
    head = {"kv_heads": config["num_attention_heads"], "head_size": config["qk_nope_head_dim"] + latent.rope_size}
    return {"experts": experts, "latent": latent, **head}
