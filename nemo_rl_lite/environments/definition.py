"""What can be told from an environment's class, with no instance: its hooks, its tools, and what it needs."""

import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from types import MethodType
from typing import Any

from nemo_rl_lite.config.env import EnvConfig
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.rewards import functions, tools

BUILT_IN = {
    "openenv": "nemo_rl_lite.environments.openenv:OpenEnv",
    "reasoning_gym": "nemo_rl_lite.environments.reasoning_gym:ReasoningGym",
}


@dataclass(frozen=True)
class Definition:
    """One entry of `env.environment`, with its arguments."""

    name: str
    source: str
    kwargs: Mapping[str, Any]

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "source": self.source, "kwargs": self.kwargs}

    @cached_property
    def environment_class(self) -> Any:
        if self.source in BUILT_IN and not find_spec(self.source):
            extra = self.source.replace("_", "-")
            raise UserError(f"It needs an extra: pip install 'nemo-rl-lite[{extra}]'")
        found = functions.load(BUILT_IN.get(self.source, self.source))
        if not inspect.isclass(found):
            raise UserError(f"{self.source} is no class. To give a class arguments, use env.environment_kwargs.")
        return found

    @cached_property
    def hooks(self) -> frozenset[str]:
        """The methods that we call. In TRL, `step` and `close` are tools, and one that is written so stays one."""
        hooks = {"reset", "step", "get_reward", "close"} & self._methods.keys()
        if "step" in hooks and not _answers_replies(self._methods["step"]):
            hooks.remove("step")
        if "close" in hooks and functions.required(self._methods["close"]):
            hooks.remove("close")
        return frozenset(hooks)

    @property
    def gives_rewards(self) -> bool:
        return "step" in self.hooks or "get_reward" in self.hooks

    @cached_property
    def tool_names(self) -> list[str]:
        return [name for name in self._methods if name not in self.hooks]

    @cached_property
    def tool_schemas(self) -> list[dict[str, Any]]:
        try:
            return [tools.schema_of_function(self._methods[name], name) for name in self.tool_names]
        except UserError as error:
            raise UserError(f"{error}\nEach public method is a tool. Begin the name of a helper with `_`.") from None

    @property
    def required_columns(self) -> list[str]:
        return functions.required(self._methods["reset"])

    def check(self) -> None:
        if "reset" not in self.hooks:
            raise UserError(f"{self.source} has no method reset.")
        try:
            inspect.signature(self.environment_class).bind(**self.kwargs)
        except TypeError as error:
            raise UserError(f"{self.source} cannot be made from env.environment_kwargs: {error}.") from None
        if self.source in BUILT_IN:
            self.environment_class._check(**self.kwargs)
        assert self.tool_schemas is not None

    @cached_property
    def _methods(self) -> dict[str, Callable[..., Any]]:
        """The public methods in TRL's order, each bound to a stand-in so that its signature has no `self`."""
        methods: dict[str, Callable[..., Any]] = {}
        for name, function in inspect.getmembers(self.environment_class, inspect.isfunction):
            if not name.startswith("_"):
                is_static = isinstance(inspect.getattr_static(self.environment_class, name), staticmethod)
                methods[name] = function if is_static else MethodType(function, self)
        return methods


def definitions_of(config: EnvConfig) -> dict[str, Definition]:
    """Returns the environments that have a class, by name."""
    sources = config.environments
    return {name: Definition(name, source, config.kwargs_of(name)) for name, source in sources.items() if source}


def _answers_replies(step: Callable[..., Any]) -> bool:
    """Whether it takes one text, and is not said to return something other than a tuple."""
    signature = inspect.signature(step)
    if not signature.parameters or len(functions.required(step)) > 1:
        return False
    returned = typing.get_origin(signature.return_annotation) or signature.return_annotation
    returned_name = returned if isinstance(returned, str) else getattr(returned, "__name__", "")
    return returned_name.partition("[")[0] not in ("str", "int", "float", "bool", "dict", "list")
