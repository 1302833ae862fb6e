"""Llama, from which the other families say how they differ."""

from nemo_rl_lite.models.family import Family

FAMILY = Family(
    model_type="llama", classifier="LlamaForSequenceClassification", defaults={"max_position_embeddings": 2048}
)
