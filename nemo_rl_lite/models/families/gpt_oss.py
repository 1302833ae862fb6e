"""gpt-oss: attention sinks, a sliding window in every other layer, biases everywhere and a clamped SwiGLU."""

from dataclasses import replace

from nemo_rl_lite.models.architecture import Architecture, Experts
from nemo_rl_lite.models.family import Config, Family, with_sliding_window


def parse_config(config: Config, model: Architecture) -> Architecture:
    experts = Experts(
        layers=tuple(range(model.layers)),
        count=config["num_local_experts"],
        top_k=config["num_experts_per_tok"],
        size=config["intermediate_size"],
        clamp=config["swiglu_limit"],
        router_name="router",
        stacked="interleaved",
    )
    model = with_sliding_window(config, model, range(0, model.layers, 2))
    # Its config class assumes YaRN where the config names no scaling.
    return replace(model, experts=experts, qkv_bias=True, other_biases=True, sinks=True, rope_theta=None)


FAMILY = Family(
    model_type="gpt_oss",
    classifier="GptOssForSequenceClassification",
    defaults={
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
    },
    parse_config=parse_config,
    quantization="mxfp4",
    supported_values={"attention_bias": True},
)
