"""A reward model that neither backend takes, such as a BERT. It runs as transformers' own class, whole on each rank."""

from dataclasses import dataclass

from nemo_rl_lite.models.architecture import Architecture

TOKEN_TYPES = "token_type_ids"
"""The value of a sample that tells an encoder its prompt from its reply."""


@dataclass(frozen=True, kw_only=True)
class Classifier(Architecture):
    """Of `Architecture` it fills in what the plan reads."""

    is_causal: bool
    runs_remote_code: bool
    parameter_count: int

    @property
    def parameters(self) -> int:
        return self.parameter_count
