"""Settings as a file that loads again as a recipe."""

import re
from typing import Any

import yaml

HEADER = "# @package _global_"


def as_recipe(settings: dict[str, Any], is_resolved: bool = True) -> str:
    """In values that are resolved, `${` is text."""
    values = escaped(settings) if is_resolved else settings
    return f"{HEADER}\n" + yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    # OmegaConf reads backslashes as escapes only before an interpolation.
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
