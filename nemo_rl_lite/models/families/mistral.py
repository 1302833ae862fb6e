"""Mistral: Llama with a sliding window."""

from nemo_rl_lite.models.architecture import Architecture
from nemo_rl_lite.models.family import Config, Family, with_sliding_window


def parse_config(config: Config, model: Architecture) -> Architecture:
    return with_sliding_window(config, model, range(model.layers))


FAMILY = Family(
    model_type="mistral",
    classifier="MistralForSequenceClassification",
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    parse_config=parse_config,
)
