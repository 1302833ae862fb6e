"""Reads a model's shape from its `config.json` alone: no weights, and no import that takes seconds.

A family gives `DEFAULTS`, which its class in `transformers` assumes for keys that are left out, and `parse_config`.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_rl_lite.errors import UserError
from nemo_rl_lite.models.architecture import Architecture
from nemo_rl_lite.models.families import deepseek_v3, dense, gpt_oss, qwen3_moe

FAMILIES = {
    **{name: (defaults, dense.parse_config) for name, defaults in dense.DEFAULTS.items()},
    "qwen3_moe": (qwen3_moe.DEFAULTS, qwen3_moe.parse_config),
    "deepseek_v3": (deepseek_v3.DEFAULTS, deepseek_v3.parse_config),
    "gpt_oss": (gpt_oss.DEFAULTS, gpt_oss.parse_config),
}
ALIASES = {"kimi_k2": "deepseek_v3"}
"""Types that name their own copy of a family's code. transformers reads Kimi-K2.5's language model in the same way."""
# The others change their frequencies with the length of the batch, so sampler and trainer could not agree.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def read_config(config_file: Path) -> dict[str, Any]:
    """With the `model_type` under which transformers knows the architecture."""
    try:
        config = json.loads(config_file.read_bytes())
    except ValueError as error:
        raise UserError(f"{config_file} is not valid JSON: {error}.") from None
    if family := ALIASES.get(config.get("model_type")):
        config["model_type"] = family
    return config


def read_architecture(config_file: Path) -> Architecture:
    given = read_config(config_file)
    family = given.get("model_type")
    if family == "nemotron_h":
        raise UserError("Nemotron-Nano-v2 and other nemotron_h models have Mamba layers, which are not supported yet.")
    if family not in FAMILIES:
        raise UserError(f"The architecture {family!r} is not supported; {', '.join([*FAMILIES, *ALIASES])} are.")
    defaults, parse_config = FAMILIES[family]
    config = defaults | given
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    _refuse_unsupported(config, rope)
    try:
        common = {
            "layers": config["num_hidden_layers"],
            "hidden_size": config["hidden_size"],
            "mlp_size": config["intermediate_size"],
            "heads": config["num_attention_heads"],
            "kv_heads": config.get("num_key_value_heads") or config["num_attention_heads"],
            "head_size": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
            "vocab_size": config["vocab_size"],
            "tied_head": config.get("tie_word_embeddings", False),
            "norm_epsilon": config.get("rms_norm_eps", 1e-6),
            "max_length": _max_length(config["max_position_embeddings"], rope),
            "fp8_block": _fp8_block(family, config.get("quantization_config")),
        }
        model = Architecture(family, **(common | parse_config(config)))
    except KeyError as missing:
        raise UserError(f"{config_file} has no {missing}.") from None
    if model.experts and not model.experts.layers:
        raise UserError(f"This {family} model has no layer with experts.")
    return replace(model, mlp_size=0) if all(map(model.has_experts, range(model.layers))) else model


def for_export(config: dict[str, Any], precision: str) -> dict[str, Any]:
    """An export has plain weights, no layers that predict further tokens, and no code of its own."""
    config = {key: value for key, value in config.items() if key not in ("quantization_config", "auto_map")}
    changes = {"torch_dtype": precision, "num_nextn_predict_layers": 0, "num_mtp_layers": 0}
    return config | {"dtype": precision} | {key: value for key, value in changes.items() if key in config}


def _rope_type(rope: dict[str, Any]) -> str:
    return rope.get("rope_type", rope.get("type", "default"))


def _max_length(stated: int, rope: dict[str, Any]) -> int:
    # Qwen's model cards turn YaRN on without raising max_position_embeddings.
    if _rope_type(rope) == "yarn" and rope.get("factor"):
        return max(stated, int(rope["factor"] * rope.get("original_max_position_embeddings", stated)))
    return stated


def _fp8_block(family: str, quantisation: dict[str, Any] | None) -> tuple[int, ...] | None:
    if not quantisation:
        return None
    method, block = quantisation.get("quant_method"), quantisation.get("weight_block_size")
    readable = "mxfp4" if family == "gpt_oss" else "fp8"  # block scales belong to a plain matrix, of any family
    if method != readable:
        raise UserError(f"The model's weights are quantised with {method}, and for {family} only {readable} is read.")
    if method == "fp8" and not block:
        raise UserError("The model's weights are quantised with fp8 and no weight_block_size. Only block FP8 is read.")
    return tuple(block) if block else None


def _refuse_unsupported(config: dict[str, Any], rope: dict[str, Any]) -> None:
    if _rope_type(rope) not in ROPE_TYPES:
        raise UserError(f"The RoPE type {_rope_type(rope)!r} is not supported; {', '.join(ROPE_TYPES)} are.")
    supported = {"hidden_act": "silu", "mlp_bias": False, "partial_rotary_factor": 1}
    supported |= {"attention_bias": config["model_type"] == "gpt_oss", "scoring_func": "sigmoid", "moe_layer_freq": 1}
    for key, value in supported.items():
        if (found := (config | rope).get(key)) not in (value, None):
            raise UserError(f"The model's config has {key}={found!r}, and only {value!r} is supported.")
    if not all(name.endswith("ForCausalLM") for name in config.get("architectures") or []):
        raise UserError(f"The model is a {config['architectures'][0]}, not a causal language model.")
