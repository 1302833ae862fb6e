"""The supported model families, and how a `config.json` is read. That needs no weights, and no slow import.

To add a family, write a file here that defines `FAMILY` (`mistral.py` is a short one), and name it in `MODULES`.
"""

import json
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from nemo_rl_lite.errors import UnsupportedModel, UserError
from nemo_rl_lite.models.architecture import Architecture, Block
from nemo_rl_lite.models.family import ANY_VALUE, Config, Family, length_with_yarn, rope_settings, rope_type
from nemo_rl_lite.models.score_head import ScoreHead, is_classifier

MODULES = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "deepseek_v3",
    "gpt_oss",
    "nemotron_h",
    "qwen3_next",
    "qwen3_5",
    "qwen3_5_text",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
)
SUPPORTED_VALUES = {
    "hidden_act": "silu",
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "attention_bias": False,
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
}
"""Config keys that would change the results, each with the only value that is read unless a family says otherwise."""
# The others change their frequencies with the length of the batch, so sampler and trainer could not agree.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def all_families() -> list[Family]:
    return [import_module(f"{__name__}.{module}").FAMILY for module in MODULES]


def find_family(model_type: str | None) -> Family | None:
    """Returns the family that has this type or alias."""
    return next((family for family in all_families() if model_type in (family.model_type, *family.aliases)), None)


def read_config(config_file: Path) -> dict[str, Any]:
    """Returns the config, with its family's `model_type` in place of an alias."""
    config = read_json(config_file)
    family = find_family(config.get("model_type"))
    if family:
        config["model_type"] = family.model_type
    return config


def read_architecture(config_file: Path, with_score_head: bool = False) -> Architecture:
    """Returns the model's shape, or refuses a model that would not be computed rightly."""
    given = read_json(config_file)
    family = _supported_family(given.get("model_type"))
    try:
        config = {**family.defaults, **family.flatten_config(given)}
        _refuse_unsupported(family, config)
        if not (with_score_head and is_classifier(given)):
            _refuse_other_heads(config)
        model = family.parse_config(config, _parse_llama_keys(family, config))
    except KeyError as missing:
        raise UserError(f"{config_file} has no {missing}.") from None
    if model.experts and not model.experts.layers:
        raise UnsupportedModel(f"This {model.family} model has no layer with experts.")
    if with_score_head:
        model = replace(model, tied_head=False, score_head=ScoreHead.of(given, family.classifier))
    return model if model.layers_with(Block.MLP) else replace(model, mlp_size=0)


def transformers_config(config_file: Path, transformers_type: str) -> Any:
    """Returns the config as an object of transformers' class for that type. Imports transformers, which is slow."""
    from transformers import CONFIG_MAPPING

    if transformers_type not in CONFIG_MAPPING:
        raise UserError(
            f"transformers has no model type {transformers_type!r}. Upgrade it, or set `transformers_type` in that "
            "family's file to a type whose config has the same RoPE keys, such as 'llama'."
        )
    return CONFIG_MAPPING[transformers_type].from_dict(read_json(config_file) | {"model_type": transformers_type})


def config_for_tokenizer(config_file: Path) -> Any:
    """Returns `AutoTokenizer`'s `config` for a model whose type transformers knows by another name, and else None.

    For a type that it does not know, transformers takes a generic config, which fails on scaled RoPE.
    """
    if not config_file.is_file():
        return None
    model_type = json.loads(config_file.read_bytes()).get("model_type")
    family = find_family(model_type)
    if not family or _transformers_type(family) == model_type:
        return None
    return transformers_config(config_file, _transformers_type(family))


def for_export(config: dict[str, Any]) -> dict[str, Any]:
    """Returns an export's config: plain weights, no multi-token prediction (MTP) layers, and no code of its own."""
    config = {key: value for key, value in config.items() if key not in ("quantization_config", "auto_map")}
    if config.get("text_config"):
        config["text_config"] = for_export(config["text_config"])
    return config | {key: 0 for key in ("num_nextn_predict_layers", "num_mtp_layers") if key in config}


def read_json(config_file: Path) -> dict[str, Any]:
    try:
        return json.loads(config_file.read_bytes())
    except ValueError as error:
        raise UserError(f"{config_file} is not valid JSON: {error}.") from None


def _supported_family(model_type: str | None) -> Family:
    found = find_family(model_type)
    if found:
        return found
    types = [family.model_type for family in all_families()]
    aliases = [alias for family in all_families() for alias in family.aliases]
    raise UnsupportedModel(f"The architecture {model_type!r} is not supported; {', '.join(types + aliases)} are.")


def _transformers_type(family: Family) -> str:
    return family.transformers_type or family.model_type


def _parse_llama_keys(family: Family, config: Config) -> Architecture:
    return Architecture(
        family=family.model_type,
        transformers_type=_transformers_type(family),
        layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        mlp_size=config["intermediate_size"],
        heads=config["num_attention_heads"],
        kv_heads=config.get("num_key_value_heads") or config["num_attention_heads"],
        head_size=config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        vocab_size=config["vocab_size"],
        tied_head=config.get("tie_word_embeddings", False),
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        max_length=length_with_yarn(config["max_position_embeddings"], rope_settings(config)),
        rope_theta=_plain_rope_theta(config),
        fp8_block=_fp8_block(family, config),
    )


def _plain_rope_theta(config: Config) -> float | None:
    rope = rope_settings(config)
    return rope.get("rope_theta", config.get("rope_theta")) if rope_type(rope) == "default" else None


def _fp8_block(family: Family, config: Config) -> tuple[int, int] | None:
    quantization = config.get("quantization_config")
    if not quantization:
        return None
    method = quantization.get("quant_method")
    block = quantization.get("weight_block_size")
    if method != family.quantization:
        raise UserError(
            f"The model's weights are quantised with {method}, "
            f"and for {family.model_type} only {family.quantization} is read."
        )
    if method == "fp8" and not block:
        raise UserError("The model's weights are quantised with fp8 and no weight_block_size. Only block FP8 is read.")
    return tuple(block) if block else None


def _refuse_unsupported(family: Family, config: Config) -> None:
    rope = rope_settings(config)
    if rope_type(rope) not in ROPE_TYPES:
        raise UnsupportedModel(f"The RoPE type {rope_type(rope)!r} is not supported; {', '.join(ROPE_TYPES)} are.")
    for key, supported in {**SUPPORTED_VALUES, **family.supported_values}.items():
        found = rope.get(key, config.get(key))
        if supported is not ANY_VALUE and found not in (supported, None):
            raise UnsupportedModel(f"The model's config has {key}={found!r}, and only {supported!r} is supported.")


def _refuse_other_heads(config: Config) -> None:
    if not all(name.endswith("ForCausalLM") for name in config.get("architectures") or []):
        raise UserError(f"The model is a {config['architectures'][0]}, not a causal language model.")
