"""Nemotron-H, Nano-v2 and Nemotron-3 Nano: a layer is Mamba-2, attention without RoPE, an MLP, or experts."""

from dataclasses import replace
from math import inf

from nemo_rl_lite.errors import UnsupportedModel
from nemo_rl_lite.models.architecture import Architecture, Block, Recurrent, TensorNames
from nemo_rl_lite.models.families import deepseek_v3
from nemo_rl_lite.models.family import ANY_VALUE, Config, Family

BLOCKS = {
    **dict.fromkeys(["M", "mamba", "linear_attention"], Block.RECURRENT),
    **dict.fromkeys(["*", "attention", "full_attention"], Block.ATTENTION),
    **dict.fromkeys(["-", "mlp"], Block.MLP),
    **dict.fromkeys(["E", "moe"], Block.EXPERTS),
}
"""By their letters in `hybrid_override_pattern`, and their older and newer names in `layers_block_type`."""
OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}
NO_TIME_STEP_LIMIT = ([0, inf], [0, {"__float__": "Infinity"}])
"""As Python's `json` writes it, and as transformers does."""


def flatten_config(config: Config) -> Config:
    pattern = config.get("layers_block_type") or config["hybrid_override_pattern"]
    renamed = {new: config[old] for old, new in OLDER_KEYS.items() if old in config}
    return {**config, **renamed, "layers_block_type": pattern, "num_hidden_layers": len(pattern)}


def parse_config(config: Config, model: Architecture) -> Architecture:
    # transformers 5.17 also clamps the time step at `time_step_min`, which NVIDIA's own code uses only to initialise.
    if config["time_step_limit"] not in NO_TIME_STEP_LIMIT:
        raise UnsupportedModel(
            f"The model's config has time_step_limit={config['time_step_limit']}, and none is supported."
        )
    if unknown := set(config["layers_block_type"]) - set(BLOCKS):
        raise UnsupportedModel(f"The model's config has a layer of the unknown type {min(unknown)!r}.")
    model = replace(
        model,
        single_blocks=tuple(BLOCKS[name] for name in config["layers_block_type"]),
        norm_epsilon=config["layer_norm_epsilon"],
        rope_share=0.0,
        gated_mlp=False,
        names=TensorNames("backbone.", other_prefix="model.", embedding="embeddings", final_norm="norm_f"),
        stores_mtp_layer=True,
    )
    recurrent = Recurrent(
        layers=tuple(model.layers_with(Block.RECURRENT)),
        kind="mamba",
        heads=config["mamba_num_heads"],
        key_heads=config["n_groups"],
        key_size=config["ssm_state_size"],
        value_size=config["mamba_head_dim"],
        conv_width=config["conv_kernel"],
        conv_bias=config["use_conv_bias"],
    )
    shared_size = config["moe_shared_expert_intermediate_size"]
    experts = deepseek_v3.parse_experts(config, model.layers_with(Block.EXPERTS), shared_size)
    return replace(
        model, recurrent=recurrent if recurrent.layers else None, experts=experts if experts.layers else None
    )


FAMILY = Family(
    model_type="nemotron_h",
    defaults={
        "max_position_embeddings": 4096,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "layer_norm_epsilon": 1e-5,
        "ssm_state_size": 128,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "time_step_limit": [0, inf],
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
    },
    flatten_config=flatten_config,
    parse_config=parse_config,
    supported_values={
        "partial_rotary_factor": ANY_VALUE,  # there is no RoPE
        "mlp_hidden_act": "relu2",
        "mamba_hidden_act": "silu",
        "use_bias": False,
        "mamba_proj_bias": False,
        "tie_word_embeddings": False,
        "sliding_window": None,
        "moe_latent_size": None,
    },
)
