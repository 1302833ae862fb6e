"""Settings with two keys: one that names no backend, and one under `policy.megatron_cfg`."""

from collections.abc import Mapping
from typing import Any

from nemo_rl_lite.config.policy import PolicyConfig

_SECTIONS = {"optimizer": "optimizer", "scheduler": "scheduler", "lora": "peft"}
MEGATRON_KEYS = {
    f"policy.{section}.{name}": f"policy.megatron_cfg.{megatron_section}.{name}"
    for section, megatron_section in _SECTIONS.items()
    for name in type(PolicyConfig.model_fields[section].default).model_fields
}
"""By the key that names no backend. The code reads that one, and a run's files hold Megatron's."""
OTHER_KEY = MEGATRON_KEYS | {megatron: neutral for neutral, megatron in MEGATRON_KEYS.items()}


def is_given(nested: Any, key: str) -> bool:
    for name in key.split("."):
        if not isinstance(nested, Mapping) or name not in nested:
            return False
        nested = nested[name]
    return True


def unwritten_keys(nested: Any) -> dict[str, str]:
    """Returns the other key of each setting that is given under one key only, with the given one."""
    return {other: key for key, other in OTHER_KEY.items() if is_given(nested, key) and not is_given(nested, other)}
