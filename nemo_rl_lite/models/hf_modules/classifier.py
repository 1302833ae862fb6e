"""Describes and loads a `Classifier`."""

from typing import Any

import torch

from nemo_rl_lite.errors import UserError
from nemo_rl_lite.models.classifier import Classifier
from nemo_rl_lite.models.hf_modules.probe import describe
from nemo_rl_lite.models.hf_modules.skeleton import ModelSource, build_skeleton
from nemo_rl_lite.models.hf_modules.trace import length_limit


def describe_classifier(source: ModelSource) -> Classifier:
    try:
        model = build_skeleton(source, torch.float32)
    except UserError:
        raise
    except Exception as error:  # the model's code may fail in any way
        raise UserError(f"transformers could not build this model: {describe(error)}") from None
    config = model.config.get_text_config()
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(positions, "padding_idx", None)  # RoBERTa's positions start after it
    heads = getattr(config, "num_attention_heads", 1)
    return Classifier(
        family=config.model_type,
        transformers_type=config.model_type,
        layers=getattr(config, "num_hidden_layers", 1),
        hidden_size=config.hidden_size,
        mlp_size=getattr(config, "intermediate_size", None) or 4 * config.hidden_size,
        heads=heads,
        kv_heads=heads,
        head_size=config.hidden_size // heads,
        vocab_size=config.vocab_size,
        tied_head=False,
        norm_epsilon=0.0,
        max_length=length_limit(config) - (0 if padding is None else padding + 1),
        rope_share=0.0,
        score_head=source.score_head(),
        is_causal=hasattr(model, "score"),  # encoders call their head `classifier`
        runs_remote_code=source.runs_remote_code,
        parameter_count=sum(parameter.numel() for parameter in model.parameters()),
    )


def load_classifier(source: ModelSource, dtype: torch.dtype) -> Any:
    options = {"config": source.config(), "trust_remote_code": source.runs_remote_code, "use_safetensors": True}
    model, report = source.auto_class.from_pretrained(source.folder, dtype=dtype, output_loading_info=True, **options)
    if report["missing_keys"]:  # transformers would leave them random
        raise UserError(f"The weights in {source.folder} have no {min(report['missing_keys'])}.")
    return model.eval()
