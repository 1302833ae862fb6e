"""Qwen3: Llama with a norm on each head's queries and keys, and optionally a sliding window in the later layers."""

from dataclasses import replace

from nemo_rl_lite.models.architecture import Architecture
from nemo_rl_lite.models.family import Config, Family, with_sliding_window


def parse_config(config: Config, model: Architecture) -> Architecture:
    if config.get("use_sliding_window"):
        model = with_sliding_window(config, model, range(model.layers)[config["max_window_layers"] :])
    return replace(model, qk_norm=True)


FAMILY = Family(
    model_type="qwen3",
    classifier="Qwen3ForSequenceClassification",
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "head_dim": 128,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    parse_config=parse_config,
)
