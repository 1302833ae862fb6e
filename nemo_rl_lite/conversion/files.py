"""Reads a config file as NeMo-RL does: with the files that its `defaults` name, and with its interpolations."""

import os
from collections.abc import Iterator, Mapping
from io import StringIO
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl_lite.errors import UserError

REPLACES = "_override_"
"""Marks a section that takes the place of the inherited one, where others are merged into it."""


def read_config(file: Path, children: tuple[Path, ...] = ()) -> DictConfig:
    """Returns the file merged into its parents, of which a later one wins. Nothing is resolved yet."""
    if file.resolve() in map(Path.resolve, children):
        raise UserError(f"{file} is among its own defaults.")
    if children and not file.exists():
        raise UserError(f"{children[-1]} inherits from {os.path.normpath(file)}, and there is no such file.")
    own = read_alone(file)
    parents = own.pop("defaults", None) or []
    config = OmegaConf.create()
    for parent in [parents] if isinstance(parents, str) else parents:
        if not isinstance(parent, str):
            raise UserError(
                f"The defaults of {file} have {parent}, where a NeMo-RL config has a file's path. "
                "A recipe of ours starts with the line `# @package _global_`."
            )
        config = _merged(config, read_config(file.parent / Path(parent).expanduser(), (*children, file)), file)
    return _merged(config, OmegaConf.create(own), file)


def read_alone(file: Path) -> dict[str, Any]:
    try:
        content = OmegaConf.to_container(OmegaConf.load(StringIO(file.read_text(encoding="utf-8-sig"))))
    except (OSError, UnicodeDecodeError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"{file} cannot be read: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{file} holds a list, where sections of settings should be.")
    return {str(name): section for name, section in content.items()}


def leaves_of(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each dotted key with its value. A list is one value, and an empty section has none."""
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from leaves_of(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _merged(parent: DictConfig, child: DictConfig, file: Path) -> DictConfig:
    _make_way(parent, child)
    try:
        merged = OmegaConf.merge(parent, child)
    except (OmegaConfBaseException, TypeError) as error:
        raise UserError(f"{file} cannot be merged with its defaults: {error}") from None
    assert isinstance(merged, DictConfig)
    return merged


def _make_way(parent: Any, child: DictConfig) -> None:
    """Removes from the parent the sections that the child replaces, and the child's marks."""
    for name, section in child.items_ex(resolve=False):
        if not isinstance(section, DictConfig):
            continue
        inherited = dict(parent.items_ex(resolve=False)).get(name) if isinstance(parent, DictConfig) else None
        if section.pop(REPLACES, False) and inherited is not None:
            del parent[name]
        _make_way(inherited, section)
