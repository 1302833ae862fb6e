"""Finds the function or class that an entry of `env.rewards`, `env.tools` or `env.environment` names."""

import importlib
import importlib.util
import inspect
import sys
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from nemo_rl_lite.errors import UserError
from nemo_rl_lite.rewards import dapo_math_reward, exact_match_reward, format_reward, length_reward, math_reward
from nemo_rl_lite.storage.checksums import file_digest

BUILT_IN: dict[str, Callable[..., Any]] = {
    "math": math_reward,
    "dapo_math": dapo_math_reward,
    "exact_match": exact_match_reward,
    "format": format_reward,
    "length": length_reward,
}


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
        raise UserError(f"{source} has no function or class {attribute}.")
    return function


def short_name(name: str) -> str:
    return name.rpartition(":")[2]


def digests(names: Iterable[str]) -> dict[str, str]:
    """Returns a digest of the file that each of the user's own functions is named in."""
    sources = {name: _import(name.rpartition(":")[0]).__file__ for name in names if ":" in name}
    return {name: file_digest(Path(file))[:32] for name, file in sources.items() if file}


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def takes_any(function: Callable[..., Any]) -> bool:
    """Whether it has `**kwargs`."""
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in inspect.signature(function).parameters.values())


def required(function: Callable[..., Any]) -> list[str]:
    """Returns the names of the arguments that have no default."""
    return [
        parameter.name
        for parameter in inspect.signature(function).parameters.values()
        if parameter.default is parameter.empty and not parameter.kind.name.startswith("VAR_")
    ]


def accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns those of the arguments that the function takes."""
    if takes_any(function):
        return dict(arguments)
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in parameters}


@cache
def _import(source: str) -> ModuleType:
    # As `python file.py` and `python -m module` would, so that it can import its neighbours.
    folder = str(Path(source).absolute().parent if source.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    if not source.endswith(".py"):
        return importlib.import_module(source)
    # The same in every process, so that the file's objects can be pickled in one and read in another.
    module_name = f"user_file_{zlib.crc32(source.encode()):08x}_{Path(source).stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(module_name, source)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module
