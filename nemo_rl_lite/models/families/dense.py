"""Llama, Mistral, Qwen2 and Qwen3."""

from typing import Any

QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": QWEN,
    "qwen3": QWEN | {"head_dim": 128},
}


def parse_config(config: dict[str, Any]) -> dict[str, Any]:
    family, layers = config["model_type"], range(config["num_hidden_layers"])
    own = {"qkv_bias": family == "qwen2", "qk_norm": family == "qwen3"}
    if family == "mistral":
        return own | windows(config, layers)
    if family != "llama" and config.get("use_sliding_window"):
        return own | windows(config, layers[config["max_window_layers"] :])
    return own


def windows(config: dict[str, Any], usual: range) -> dict[str, Any]:
    """`usual` are the layers that have one if the config does not list them."""
    kinds = config.get("layer_types")
    layers = tuple(at for at, kind in enumerate(kinds) if kind == "sliding_attention") if kinds else tuple(usual)
    size = config["sliding_window"]
    return {"sliding_window": size, "windowed_layers": layers} if size and layers else {}
