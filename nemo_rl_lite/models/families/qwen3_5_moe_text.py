"""Qwen3.5's language model with experts in every layer, beside a shared expert that has a gate of its own."""

from dataclasses import replace

from nemo_rl_lite.models.architecture import Architecture, Experts
from nemo_rl_lite.models.families import qwen3_5_text
from nemo_rl_lite.models.family import Config


def parse_experts(config: Config, model: Architecture) -> Experts:
    return Experts(
        layers=tuple(range(model.layers)),
        count=config["num_experts"],
        top_k=config["num_experts_per_tok"],
        size=config["moe_intermediate_size"],
        shared_size=config["shared_expert_intermediate_size"],
        shared_gate=True,
        shared_name="shared_expert",
        stacked="concatenated",
    )


def parse_config(config: Config, model: Architecture) -> Architecture:
    return replace(qwen3_5_text.parse_config(config, model), experts=parse_experts(config, model))


FAMILY = replace(
    qwen3_5_text.FAMILY,
    model_type="qwen3_5_moe_text",
    classifier=None,
    defaults={**qwen3_5_text.FAMILY.defaults, "num_key_value_heads": 2, "intermediate_size": 0},
    parse_config=parse_config,
)
