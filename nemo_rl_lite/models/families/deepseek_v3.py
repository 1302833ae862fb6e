"""DeepSeek-V3: multi-head latent attention (MLA), shared experts, and routing within the best groups."""

from collections.abc import Iterable
from dataclasses import replace

from nemo_rl_lite.models.architecture import Architecture, Experts, Latent
from nemo_rl_lite.models.family import Config, Family


def parse_experts(config: Config, layers: Iterable[int], shared_size: int) -> Experts:
    return Experts(
        layers=tuple(layers),
        count=config["n_routed_experts"],
        top_k=config["num_experts_per_tok"],
        size=config["moe_intermediate_size"],
        normalized=config["norm_topk_prob"],
        scale=config["routed_scaling_factor"],
        groups=(config["n_group"], config["topk_group"]),
        shared_size=shared_size,
    )


def parse_config(config: Config, model: Architecture) -> Architecture:
    shared_size = config["n_shared_experts"] * config["moe_intermediate_size"]
    experts = parse_experts(config, range(config["first_k_dense_replace"], model.layers), shared_size)
    latent = Latent(
        query_rank=config["q_lora_rank"],
        rank=config["kv_lora_rank"],
        rope_size=config["qk_rope_head_dim"],
        value_size=config["v_head_dim"],
        interleaved=config["rope_interleave"],
    )
    head_size = config["qk_nope_head_dim"] + latent.rope_size
    return replace(
        model, experts=experts, latent=latent, kv_heads=model.heads, head_size=head_size, stores_mtp_layer=True
    )


FAMILY = Family(
    model_type="deepseek_v3",
    classifier="DeepseekV3ForSequenceClassification",
    # Kimi-K2 names its own copy of this code. transformers reads Kimi-K2.5's language model in the same way.
    aliases=("kimi_k2",),
    defaults={
        "max_position_embeddings": 4096,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "q_lora_rank": 1536,
        "rope_interleave": True,
    },
    parse_config=parse_config,
)
