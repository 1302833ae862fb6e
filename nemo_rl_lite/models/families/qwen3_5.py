"""Qwen3.5 as it is published: the language model inside a wrapper with a vision tower, which is not trained."""

from dataclasses import replace

from nemo_rl_lite.models.architecture import Architecture, TensorNames
from nemo_rl_lite.models.families import qwen3_5_text
from nemo_rl_lite.models.family import Config, Family

NAMES = TensorNames("model.language_model.", carried=("model.visual.", "mtp."))


def flatten_config(config: Config) -> Config:
    architectures = [name.replace("ConditionalGeneration", "CausalLM") for name in config.get("architectures") or []]
    is_tied = config.get("tie_word_embeddings") or config["text_config"].get("tie_word_embeddings", False)
    return {**config, **config["text_config"], "architectures": architectures, "tie_word_embeddings": is_tied}


def wrapped(text_family: Family, model_type: str, classifier: str | None = None) -> Family:
    """Returns the family of the wrappers around another's models."""

    def parse_config(config: Config, model: Architecture) -> Architecture:
        return replace(text_family.parse_config(config, model), names=NAMES)

    return replace(
        text_family,
        model_type=model_type,
        classifier=classifier,
        flatten_config=flatten_config,
        parse_config=parse_config,
    )


FAMILY = wrapped(qwen3_5_text.FAMILY, "qwen3_5", "Qwen3_5ForSequenceClassification")
