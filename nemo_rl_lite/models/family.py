"""What a file in `families/` declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from nemo_rl_lite.models.architecture import Architecture

type Config = Mapping[str, Any]
"""The content of a `config.json`."""

ANY_VALUE = object()
"""In `supported_values`: the family reads this key itself."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """All that is particular to the models of one `model_type`."""

    model_type: str
    aliases: tuple[str, ...] = ()
    """Other types that name the very same architecture. Their models are read, and exported, as `model_type`."""
    transformers_type: str | None = None
    """For a type that transformers lacks: one that it has, whose config class can read this family's RoPE settings."""
    classifier: str | None = None
    """Its class for sequence classification in transformers. Without one it cannot be a reward model."""
    defaults: Config = field(default_factory=dict)
    """The values that its config class in transformers assumes for keys that are left out."""
    flatten_config: Callable[[Config], Config] = lambda config: config
    """Returns the language model's settings under Llama's keys, where a config has them elsewhere."""
    parse_config: Callable[[Config, Architecture], Architecture] = lambda config, model: model
    """Takes the config and the model as Llama's keys describe it, and returns the model with all that differs."""
    quantization: Literal["fp8", "mxfp4"] = "fp8"
    """The one `quant_method` that is read. Block FP8 suits any plain matrix, and MXFP4 only stacked experts."""
    supported_values: Config = field(default_factory=dict)
    """For each key, the only value that a config may give it. These extend and override `families.SUPPORTED_VALUES`."""


def rope_settings(config: Config) -> Config:
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def rope_type(rope: Config) -> str:
    return rope.get("rope_type", rope.get("type", "default"))


def length_with_yarn(stated: int, rope: Config) -> int:
    """Qwen's model cards turn YaRN on without raising max_position_embeddings."""
    if rope_type(rope) == "yarn" and rope.get("factor"):
        return max(stated, int(rope["factor"] * rope.get("original_max_position_embeddings", stated)))
    return stated


def with_sliding_window(config: Config, model: Architecture, default_layers: range) -> Architecture:
    """Returns the model with the config's window in the layers that `layer_types` names, or in `default_layers`."""
    layers = tuple(default_layers)
    if config.get("layer_types"):
        layers = tuple(layer for layer, kind in enumerate(config["layer_types"]) if kind == "sliding_attention")
    if not config["sliding_window"] or not layers:
        return model
    return replace(model, sliding_window=config["sliding_window"], windowed_layers=layers)
