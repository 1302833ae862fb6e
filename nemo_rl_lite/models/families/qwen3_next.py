"""Qwen3-Next: the layers of Qwen3.5 with experts, stored in another order."""

from dataclasses import replace

from nemo_rl_lite.models.architecture import Architecture, TensorNames
from nemo_rl_lite.models.families import qwen3_5_moe_text, qwen3_5_text, qwen3_moe
from nemo_rl_lite.models.family import Config


def parse_config(config: Config, model: Architecture) -> Architecture:
    model = qwen3_5_text.parse_config(config, model)
    experts = replace(
        qwen3_5_moe_text.parse_experts(config, model),
        layers=qwen3_moe.sparse_layers(config, model),
        normalized=config["norm_topk_prob"],
        stacked=None,
    )
    recurrent = model.recurrent and replace(model.recurrent, grouped_projection=True)
    return replace(model, experts=experts, recurrent=recurrent, names=TensorNames(carried=("mtp.",)))


FAMILY = replace(
    qwen3_5_text.FAMILY,
    model_type="qwen3_next",
    classifier="Qwen3NextForSequenceClassification",
    defaults={
        **qwen3_5_text.FAMILY.defaults,
        "num_key_value_heads": 2,
        "decoder_sparse_step": 1,
        "norm_topk_prob": True,
    },
    parse_config=parse_config,
)
