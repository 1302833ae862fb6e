"""The head of a reward model: one row of weights in place of the vocabulary's, as in transformers' classifiers."""

from dataclasses import dataclass
from typing import Any, Self

from nemo_rl_lite.errors import UnsupportedModel, UserError

SCORE_WEIGHT = "score.weight"
SAVED_SCORE_WEIGHT = f"base_model.model.{SCORE_WEIGHT}"
"""Its name among LoRA's adapters, with which it is trained and saved whole."""


@dataclass(frozen=True)
class ScoreHead:
    """What is known of a model's score head before its weights are read."""

    class_name: str
    """The model's class in transformers."""
    is_stored: bool
    """False if the files hold a language model, whose output head it replaces."""
    pad_token_id: int | None
    """The config's."""

    @classmethod
    def of(cls, config: dict[str, Any], class_name: str | None) -> Self:
        """`config` is the content of `config.json`."""
        if not class_name:
            raise UnsupportedModel(
                f"transformers has no class for sequence classification with a {config.get('model_type')} model, "
                "so nothing could load it as a reward model."
            )
        is_stored = is_classifier(config)
        labels = len(config["id2label"]) if config.get("id2label") else config.get("num_labels", 2)
        if is_stored and labels != 1:
            raise UserError(f"The model is a classifier with {labels} labels, and a reward is one number.")
        return cls(class_name, is_stored, (config.get("text_config") or config).get("pad_token_id"))


def is_classifier(config: dict[str, Any]) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or [])


def as_classifier(config: dict[str, Any], head: ScoreHead, pad_token_id: int | None) -> dict[str, Any]:
    """Returns the config of an export that has this head."""
    if head.is_stored:
        return config
    labels: dict[str, Any] = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    config = config | labels | {"architectures": [head.class_name], "pad_token_id": pad_token_id}
    if config.get("text_config"):
        config["text_config"] = config["text_config"] | {"pad_token_id": pad_token_id}
    return config
