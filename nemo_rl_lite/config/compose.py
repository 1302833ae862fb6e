"""Hydra's part: from the command line's overrides to nested, resolved settings."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from functools import reduce
from itertools import product
from operator import getitem
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin
from unittest.mock import patch

import yaml
from hydra import compose, initialize_config_dir
from hydra._internal.config_repository import ConfigRepository
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl_lite.algorithms import ALGORITHMS
from nemo_rl_lite.config.aliases import MEGATRON_KEYS, OTHER_KEY, is_given, unwritten_keys
from nemo_rl_lite.config.data import as_one_source
from nemo_rl_lite.config.settings import Settings, is_under, leaves, nested
from nemo_rl_lite.errors import UserError

_GIVEN_RECIPE = "given_with_config"
_PACKAGE = Path(__file__).absolute().parent.parent
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

OmegaConf.register_new_resolver("mul", lambda *factors: math.prod(factors), replace=True)
OmegaConf.register_new_resolver("add", lambda *terms: sum(terms), replace=True)
OmegaConf.register_new_resolver("sub", lambda one, other: one - other, replace=True)
OmegaConf.register_new_resolver("div", lambda one, other: one / other, replace=True)
OmegaConf.register_new_resolver("max", lambda *numbers: max(numbers), replace=True)
# So that a dataset's subset and split go away when the user names other data.
OmegaConf.register_new_resolver("if_same", lambda one, other, value: value if one == other else None, replace=True)
OmegaConf.register_new_resolver("configs", lambda: str(CONFIGS), replace=True)
_SCHEMA = Settings().model_dump()
# Hydra cannot merge a list of sources with one source, so these two sections are put together here.
_SOURCES = {f"data.{role}": _SCHEMA["data"].pop(role) for role in ("train", "validation")}
_SCHEMA["env"]["rewards"] = None  # its default depends on whether there is an environment
_SCHEMA["policy"] |= nested({key: f"${{{other}}}" for key, other in MEGATRON_KEYS.items()})["policy"]
ConfigStore.instance().store("schema", _SCHEMA)
for _name in ALGORITHMS:  # the files in configs/algorithm/ are variants of these
    ConfigStore.instance().store(_name, {"algorithm": _name}, group="algorithm", package="_global_")


class Composer:
    """Joins the config groups, a recipe and the command line's overrides."""

    def __init__(self, config_dir: Path | None = None) -> None:
        """`config_dir` holds the user's own groups, such as `recipe/`."""
        if config_dir and not config_dir.is_dir():
            raise UserError(f"--config-dir {config_dir} is not a folder.")
        self.folders = [CONFIGS, *([config_dir.absolute()] if config_dir else [])]

    def choices(self, group: str) -> list[str]:
        built_in = ALGORITHMS if group == "algorithm" else ()
        return list(dict.fromkeys([*built_in, *self.files(group)]))

    def files(self, group: str) -> dict[str, Path]:
        return {file.stem: file for folder in self.folders for file in sorted((folder / group).glob("*.yaml"))}

    def points(self, overrides: Sequence[str], sweep: bool) -> list[list[str]]:
        """Returns the overrides of each run, as Hydra takes them. Only a sweep has more than one run."""
        return [list(point) for point in product(*(self._expand(override, sweep) for override in overrides))]

    def settings(self, point: Sequence[str], resolve: bool = True) -> dict[str, Any]:
        recipe = next((one.partition("=")[2] for one in point if one.startswith("+recipe=")), None)
        return self._composed(point, recipe, resolve)

    def with_recipe(
        self, recipe: dict[str, Any], name: str, point: Sequence[str], resolve: bool = True
    ) -> dict[str, Any]:
        """Returns the settings as if `+recipe=NAME` had named a file with this content."""
        if any(override.startswith("+recipe=") for override in point):
            raise UserError("--config takes the place of +recipe. Give one of the two.")
        ConfigStore.instance().store(_GIVEN_RECIPE, recipe, group="recipe", package="_global_")
        return self._composed([f"+recipe={_GIVEN_RECIPE}", *point], name, resolve)

    def _composed(self, point: Sequence[str], recipe: str | None, resolve: bool) -> dict[str, Any]:
        search = [f"hydra.searchpath=[{_quoted(f'file://{folder}')}]" for folder in self.folders[1:]]
        try:
            overrides = _with_aliases_linked(one for one in point if not _is_about_sources(one))
            with initialize_config_dir(str(CONFIGS), version_base="1.3"), _linking_aliases_in_files():
                config = compose("config", [*search, *overrides])
            _fill_in_sources(config, filter(_is_about_sources, point))
            if recipe and not _names_output_dir(config, point):
                config.output_dir = f"outputs/{recipe}"
            return _without_links(config, resolve)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
            cause = f" {error.__cause__}" if error.__cause__ else ""
            raise UserError(
                f"The settings cannot be put together: {error}{cause}".partition("\nConfig search")[0]
            ) from None

    def _expand(self, override: str, sweep: bool) -> list[str]:
        """Returns one override in Hydra's grammar, or in a sweep one for each of its values."""
        name, has_value, text = override.partition("=")
        key = name.lstrip("+")
        if not has_value or name.startswith("~"):
            raise UserError(f"{override!r} is not of the form key=value. To unset a setting, write key=null.")
        is_group = key.isidentifier() and bool(self.choices(key))
        sweep = sweep and key != "output_dir"  # it holds the whole sweep, and may have a comma in it
        if _is_plain_text(key, text, sweep):
            return [f"++{key}={_quoted(part)}" for part in (text.split(",") if sweep else [text])]
        if text.startswith("${") and not sweep:  # Hydra's grammar takes no interpolation within another
            return [f"++{key}={_quoted(text)}"]
        try:
            parsed = OverridesParser.create().parse_override(f"{key}={text}")
        except HydraException as error:
            raise UserError(
                f"Cannot read {override!r}: {str(error).splitlines()[0]}. Quote text, as in \"key='a b'\"."
            ) from None
        if parsed.is_sweep_override() and not sweep:
            raise UserError(f"{override!r} has several values. For a sweep add -m, and for a list write [a,b].")
        values = list(parsed.sweep_string_iterator()) if parsed.is_sweep_override() else [text]
        if key == "policy.generation.stop_strings":
            values = [_with_escapes_read(value) for value in values]
        if not is_group or text.startswith("{"):
            return [f"++{key}={value}" for value in values]  # the schema, not Hydra, judges keys: all of them at once
        return self._choose_from_group(key, values)

    def _choose_from_group(self, key: str, values: list[str]) -> list[str]:
        choices = self.choices(key)
        for value in values:
            if value not in choices:
                nearest = get_close_matches(value, choices, 1, 0)[0]
                raise UserError(
                    f"There is no {key} {value!r}. Did you mean {nearest}? There are: {', '.join(choices)}."
                )
        defaults = yaml.safe_load((CONFIGS / "config.yaml").read_bytes())["defaults"]
        prefix = "" if any(key in entry for entry in defaults) else "+"
        return [f"{prefix}{key}={value}" for value in values]


def key_and_value(override: str) -> tuple[str, Any]:
    """Reads one of a point's overrides."""
    parsed = OverridesParser.create().parse_override(override)
    return parsed.key_or_group, parsed.value()


# Whatever sets one of a setting's two keys makes the other an interpolation of it. So the last one written wins.


def _with_aliases_linked(overrides: Iterable[str]) -> Iterator[str]:
    for override in overrides:
        yield override
        if override.startswith("++policy"):
            parsed = OverridesParser.create().parse_override(override)
            for other, key in unwritten_keys(nested({parsed.key_or_group: parsed.value()})).items():
                yield f"++{other}=${{{key}}}"


@contextmanager
def _linking_aliases_in_files() -> Iterator[None]:
    """Hydra has no hook between reading a file and merging it."""
    load = ConfigRepository.load_config

    def load_and_link(repository: ConfigRepository, config_path: str) -> Any:
        result = load(repository, config_path)
        if result is None:
            return None
        for other, key in unwritten_keys(OmegaConf.to_container(result.config)).items():
            OmegaConf.update(result.config, other, f"${{{key}}}")
        return result

    with patch.object(ConfigRepository, "load_config", load_and_link):
        yield


def _without_links(config: DictConfig, resolve: bool) -> dict[str, Any]:
    """Returns the settings, each under the key that was written last."""
    written: Any = OmegaConf.to_container(config)
    links = [
        key.split(".")
        for key, other in OTHER_KEY.items()
        if is_given(written, key) and reduce(getitem, key.split("."), written) == f"${{{other}}}"
    ]
    settings: Any = OmegaConf.to_container(config, resolve=resolve, throw_on_missing=True)
    for *parents, section, name in links:
        parent = reduce(getitem, parents, settings)
        del parent[section][name]
        if not parent[section]:
            del parent[section]
    return settings


def _names_output_dir(config: DictConfig, point: Sequence[str]) -> bool:
    unresolved: Any = OmegaConf.to_container(config)
    is_typed = any(override.startswith("++output_dir=") for override in point)
    return is_typed or unresolved["output_dir"] != Settings().output_dir


def _is_about_sources(override: str) -> bool:
    return any(is_under(override.lstrip("+").partition("=")[0], section) for section in _SOURCES)


def _fill_in_sources(config: DictConfig, overrides: Iterable[str]) -> None:
    if not isinstance(config.data, DictConfig):
        return  # the schema says what is wrong

    def fill(key: str, given: Any) -> None:
        value = {} if given is None else as_one_source(given)
        if isinstance(value, dict):
            value = _SOURCES[key] | value
        OmegaConf.update(config, key, value, merge=False, force_add=True)

    written: Any = OmegaConf.to_container(config.data)
    for key in _SOURCES:
        fill(key, written.get(key.removeprefix("data.")))
    for override in OverridesParser.create().parse_overrides(list(overrides)):
        if override.key_or_group in _SOURCES and not isinstance(override.value(), dict):
            fill(override.key_or_group, override.value())
        else:
            OmegaConf.update(config, override.key_or_group, override.value(), force_add=True)


def _is_plain_text(key: str, text: str, sweep: bool) -> bool:
    """Hydra would read the folder `007` as 7, and not read `lr=3e-5,a b` at all."""
    if key == "env.environment" and text.startswith("{"):
        return False
    kind = leaves()[key].annotation if key in leaves() else None
    while get_origin(kind) in (Annotated, Union, UnionType):
        kind = get_args(kind)[0]
    is_hydra = text == "null" or text.startswith(("'", '"', "[")) or "${" in text
    return kind is str and not is_hydra and not (sweep and text.startswith(("choice(", "range(", "glob(")))


def _with_escapes_read(text: str) -> str:
    r"""Hydra leaves `\n` as a backslash and a letter. `\text` and `\right` are LaTeX, and stay."""
    characters = {"n": "\n", "t": "\t", "r": "\r"}
    parsed = OverridesParser.create().parse_override(f"key={text}").value()
    if not (isinstance(parsed, list) and any(isinstance(item, str) and "\\" in item for item in parsed)):
        return text
    read = (re.sub(r"(?<!\\)\\(n|[tr](?![a-z]))", lambda found: characters[found[1]], str(item)) for item in parsed)
    return f"[{','.join(map(_quoted, read))}]"


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
