"""Qwen3.5's language model on its own: gated delta nets, and in every fourth layer attention with a gated output."""

from dataclasses import replace

from nemo_rl_lite.errors import UnsupportedModel
from nemo_rl_lite.models.architecture import Architecture, Recurrent, TensorNames
from nemo_rl_lite.models.family import ANY_VALUE, Config, Family, rope_settings

IS_RECURRENT = {"linear_attention": True, "full_attention": False}


def parse_config(config: Config, model: Architecture) -> Architecture:
    recurrent = Recurrent(
        layers=_recurrent_layers(config, model.layers),
        kind="delta",
        heads=config["linear_num_value_heads"],
        key_heads=config["linear_num_key_heads"],
        key_size=config["linear_key_head_dim"],
        value_size=config["linear_value_head_dim"],
        conv_width=config["linear_conv_kernel_dim"],
    )
    return replace(
        model,
        recurrent=recurrent if recurrent.layers else None,
        qk_norm=True,
        zero_centered_norms=True,
        output_gate=True,
        rope_share={**config, **rope_settings(config)}["partial_rotary_factor"],
        names=TensorNames(other_prefix="model.language_model."),
        stores_mtp_layer=True,
    )


def _recurrent_layers(config: Config, layers: int) -> tuple[int, ...]:
    types = config.get("layer_types")
    if not types:
        return tuple(layer for layer in range(layers) if (layer + 1) % config["full_attention_interval"])
    if unknown := set(types) - set(IS_RECURRENT):
        raise UnsupportedModel(f"The model's config has a layer of the unknown type {min(unknown)!r}.")
    return tuple(layer for layer, kind in enumerate(types) if IS_RECURRENT[kind])


FAMILY = Family(
    model_type="qwen3_5_text",
    classifier="Qwen3_5TextForSequenceClassification",
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_num_value_heads": 32,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    parse_config=parse_config,
    supported_values={"partial_rotary_factor": ANY_VALUE, "attn_output_gate": True},
)
