"""Finds the function that an entry of `env.rewards` or `env.tools` names."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Collection, Iterable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from nemo_rl_lite.errors import UserError
from nemo_rl_lite.rewards import exact_match_reward, format_reward, length_reward, math_reward
from nemo_rl_lite.storage.checksums import file_digest

BUILT_IN: dict[str, Callable[..., Any]] = {
    "math": math_reward,
    "exact_match": exact_match_reward,
    "format": format_reward,
    "length": length_reward,
}
ALWAYS_GIVEN = frozenset({"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"})


def load(name: str) -> Callable[..., Any]:
    """Returns the function for a built-in's name, `file.py:function` or `module:function`."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    source, _, attribute = name.rpartition(":")
    if not source:
        raise UserError(f"There is no built-in called {name}.")
    if source.endswith(".py") and not Path(source).is_file():
        raise UserError(f"There is no file {source}.")
    try:
        module = _import(source)
    except (Exception, SystemExit) as error:
        raise UserError(f"Importing {source} raised {type(error).__name__}: {error}") from None
    function = getattr(module, attribute, None)
    if not callable(function):
        raise UserError(f"{source} has no function {attribute}.")
    return function


def short_name(name: str) -> str:
    return name.rpartition(":")[2]


def digests(names: Iterable[str]) -> dict[str, str]:
    """Returns a digest of the file that each of the user's own functions is named in."""
    sources = {name: _import(name.rpartition(":")[0]).__file__ for name in names if name not in BUILT_IN}
    return {name: file_digest(Path(file))[:32] for name, file in sources.items() if file}


def check_columns(name: str, reward: Callable[..., Any], columns: Collection[str]) -> None:
    for parameter in inspect.signature(reward).parameters.values():
        required = parameter.default is parameter.empty and parameter.kind.name not in ("VAR_POSITIONAL", "VAR_KEYWORD")
        if required and parameter.name not in {*ALWAYS_GIVEN, *columns}:
            has = ", ".join(sorted(columns)) or "none beside the prompt"
            raise UserError(f"The reward {name} needs the column {parameter.name!r}, and the data has {has}.")


def takes(name: str, column: str) -> bool:
    return column in inspect.signature(load(name)).parameters


def accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns those of the arguments that the function takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


@cache
def _import(source: str) -> ModuleType:
    # As `python file.py` and `python -m module` would, so that it can import its neighbours.
    folder = str(Path(source).absolute().parent if source.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    if not source.endswith(".py"):
        return importlib.import_module(source)
    spec = importlib.util.spec_from_file_location(f"user_file_{len(sys.modules)}_{Path(source).stem}", source)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module
