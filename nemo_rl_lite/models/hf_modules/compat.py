"""Every private or undocumented name of transformers 5.17, and one of torch, that this package uses."""

import re
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)


def attention_name(model: Any) -> str:
    return model.config.get_text_config()._attn_implementation


def set_attention(model: Any, name: str) -> None:
    for config in _configs(model):
        config._attn_implementation = name


def set_experts(model: Any, name: str) -> None:
    for config in _configs(model):
        config._experts_implementation = name


def uses_experts_interface(module: Any) -> bool:
    return hasattr(module, "is_concatenated") and hasattr(module, "_apply_gate")


def stays_in_float32(model: Any, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in model._keep_in_fp32_modules_strict or ())


def is_known_to_be_unread(model: Any, stored_name: str) -> bool:
    patterns = [r"rotary_emb\.inv_freq", r"position_ids$", *(model._keys_to_ignore_on_load_unexpected or ())]
    return any(re.search(pattern, stored_name) for pattern in patterns)


def version_of(tensor: Tensor) -> int:
    """Returns a number that grows with each change in place."""
    return tensor._version


def _configs(model: Any) -> list[Any]:
    """A part of a model may hold a copy of the config."""
    configs = (getattr(module, "config", None) for module in model.modules())
    return list({id(config): config for config in configs if isinstance(config, PreTrainedConfig)}.values())


class Conversions:
    """How transformers turns the tensors in a model's files into those of its modules, and back."""

    def __init__(self, model: Any, stored_names: Iterable[str]) -> None:
        self._model = model
        transforms = get_model_conversion_mapping(model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._converters = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        self.sources: dict[str, dict[str, str | None]] = {}
        """By a name in the model: the stored tensors that go into it, each with its converter's pattern if any."""
        known = model.state_dict()
        for stored in sorted(stored_names, key=dot_natural_key):
            name, pattern = rename_source_key(stored, renamings, converters, model.base_model_prefix, known)
            if name not in known and stored in known:
                name, pattern = stored, None
            self.sources.setdefault(name, {})[stored] = pattern
        model._weight_conversions = [transform for transform in transforms if transform.was_used()]

    def is_renamed_only(self, name: str) -> bool:
        return not any(self.sources[name].values())

    def convert(self, name: str, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the tensor of that name, and any others that come out of the same stored ones."""
        patterns = self.sources[name]
        if self.is_renamed_only(name):
            return {name: stored[next(iter(patterns))]}
        converter = deepcopy(self._converters[next(iter(patterns.values()))])
        for stored_name, pattern in patterns.items():
            converter.add_tensor(name, stored_name, pattern, stored[stored_name])
        converted = converter.convert(name, model=self._model, config=self._model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in converted.items()}

    def revert(self, name: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.is_renamed_only(name):
            return {next(iter(self.sources[name])): tensors[name]}
        return revert_weight_conversion(self._model, tensors)
