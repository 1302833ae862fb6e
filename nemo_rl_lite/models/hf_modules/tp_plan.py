"""Reads the tensor-parallel plan that a model declares in transformers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from nemo_rl_lite.errors import UnsupportedModel
from nemo_rl_lite.models.hf_modules import compat
from nemo_rl_lite.models.hf_modules.skeleton import stored_tensors

COLUMNS = "colwise"
ROWS = "rowwise"
GATHERED_COLUMNS = "colwise_gather_output"
ROWS_OF_WHOLE_INPUT = "rowwise_split_input"
EXPERTS = "moe_tp_experts"
SUMMED_GRADIENT = "replicated_with_grad_allreduce"
"""For a norm that sees only this rank's heads."""
SHARED_ROPE_KEY = "mla_kv_a_proj"
"""For MLA's projection, the end of whose output is a key for all heads."""
VOCABULARY = "vocabulary"
"""Ours, for the embedding and the head, whatever the plan says of them."""
_SYNONYMS = {"colwise_rep": GATHERED_COLUMNS, "rowwise_rep": ROWS_OF_WHOLE_INPUT}
_LINEAR_STYLES = (COLUMNS, ROWS, GATHERED_COLUMNS, ROWS_OF_WHOLE_INPUT, SHARED_ROPE_KEY)
_EXPERT_STYLES = {"gate_up_proj": "packed_colwise", "down_proj": ROWS}


@dataclass(frozen=True)
class Split:
    """How TP cuts a tensor."""

    dim: int
    parts: int = 1
    """The tensor holds this many one after another, such as gate and up, and each is cut on its own."""
    is_vocabulary: bool = False
    """It is padded first."""


def vocabulary_styles(model: Any) -> dict[str, str]:
    embedding = model.get_input_embeddings()
    ends = [model.get_output_embeddings(), embedding if isinstance(embedding, nn.Embedding) else None]
    return {name: VOCABULARY for name, module in model.named_modules() if any(module is end for end in ends)}


def layer_styles(model: Any, layers: tuple[str, ...]) -> dict[str, str]:
    """Returns the style of each module in the decoder layers that has one. Refuses a plan that we cannot follow."""
    plan = model.tp_plan or {}
    styles = {}
    for layer in layers:
        for name, module in model.get_submodule(layer).named_modules(prefix=layer):
            style = _style_of(name, plan)
            by_parameter = {key: _style_of(f"{name}.{key}", plan) for key, _ in module.named_parameters(recurse=False)}
            if not (style or any(by_parameter.values())):
                continue
            if not (style and _is_followed(module, style, by_parameter)):
                named = style or next(filter(None, by_parameter.values()))
                raise UnsupportedModel(f"Its plan has {named} for {name}, which is not supported there.")
            styles[name] = style
    if not styles:
        raise UnsupportedModel("The model has no tensor-parallel plan in transformers.")
    return styles


def splits_of(model: Any, styles: Mapping[str, str]) -> dict[str, Split]:
    """Returns how each tensor that is not replicated is cut."""
    splits: dict[str, Split] = {}
    for name, style in styles.items():
        if style == VOCABULARY:
            by_tensor = dict.fromkeys(("weight", "bias"), Split(0, is_vocabulary=True))
        elif style in (COLUMNS, GATHERED_COLUMNS):
            by_tensor = dict.fromkeys(("weight", "bias"), Split(0))
        elif style in (ROWS, ROWS_OF_WHOLE_INPUT):
            by_tensor = {"weight": Split(1)}
        else:
            by_tensor = {"gate_up_proj": Split(1, parts=2), "down_proj": Split(2)} if style == EXPERTS else {}
        splits |= {f"{name}.{key}": split for key, split in by_tensor.items()}
    tensors = stored_tensors(model)
    by_identity = {id(tensors[name]): split for name, split in splits.items() if name in tensors}
    return {name: by_identity[id(tensor)] for name, tensor in tensors.items() if id(tensor) in by_identity}


def _style_of(name: str, plan: Mapping[str, str]) -> str | None:
    style = plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))
    return _SYNONYMS.get(style, style) if style else None


def _is_followed(module: Any, style: str, by_parameter: Mapping[str, str | None]) -> bool:
    if style == EXPERTS:
        is_usual = compat.uses_experts_interface(module) and module.is_concatenated and not module.is_transposed
        return is_usual and by_parameter == _EXPERT_STYLES
    if any(by_parameter.values()):
        return False
    return style == SUMMED_GRADIENT or (style in _LINEAR_STYLES and type(module) is nn.Linear)
