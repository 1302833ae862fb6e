"""An entry of `env.rewards`, with its arguments from `env.reward_kwargs`."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nemo_rl_lite.config.env import EnvConfig
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.rewards import functions, verl

JUDGE = "judge"
"""The one built-in that is no function: the driver itself asks the endpoint."""
ALWAYS_GIVEN = frozenset({"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"})
ENVIRONMENTS = "environments"

_made: dict[str, Callable[..., Any]] = {}
"""What factories have returned in this process. They may be slow, and what they make may hold a connection."""


@dataclass(frozen=True)
class Reward:
    """A reward function in TRL's convention, whichever way it was written. It is loaded when first needed."""

    name: str
    kwargs: Mapping[str, Any]

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "kwargs": self.kwargs}

    @cached_property
    def _bound(self) -> tuple[Callable[..., Any], Mapping[str, Any]]:
        """The function, and the arguments from the settings that it has yet to be given."""
        function = functions.load(self.name)
        self._check_kwargs(function)
        if verl.is_compute_score(function):
            self._check_verl(function)
            return verl.as_reward(function, self.kwargs), {}
        if self._is_factory(function):
            return self._made_by(function), {}
        return function, self.kwargs

    @property
    def is_async(self) -> bool:
        function, _ = self._bound
        return functions.is_async(function)

    @property
    def required(self) -> list[str]:
        """The arguments that it must be given at each call."""
        function, kwargs = self._bound
        return [name for name in functions.required(function) if name not in kwargs]

    def takes(self, argument: str) -> bool:
        """Whether the function asks for it by name."""
        function, _ = self._bound
        return argument in inspect.signature(function).parameters

    def accepted(self, given: dict[str, Any]) -> dict[str, Any]:
        function, _ = self._bound
        return functions.accepted(function, given)

    def __call__(self, arguments: dict[str, Any]) -> Any:
        function, kwargs = self._bound
        return function(**arguments | dict(kwargs))

    def check_columns(self, columns: Collection[str]) -> None:
        for needed in self.required:
            if needed not in {*ALWAYS_GIVEN, ENVIRONMENTS, *columns}:
                has = ", ".join(sorted(columns)) or "none beside the prompt"
                raise UserError(f"The reward {self.name} needs the column {needed!r}, and the data has {has}.")

    def _check_kwargs(self, function: Callable[..., Any]) -> None:
        takes_any = self.name not in functions.BUILT_IN and functions.takes_any(function)
        for name in self.kwargs:
            if name in ALWAYS_GIVEN or not (takes_any or name in inspect.signature(function).parameters):
                raise UserError(f"env.reward_kwargs gives it {name!r}, which is no option of that function.")

    def _check_verl(self, function: Callable[..., Any]) -> None:
        for needed in functions.required(function):
            if needed not in {*verl.GIVEN, *verl.GIVEN_AS_LISTS, *self.kwargs}:
                raise UserError(f"It needs {needed!r}. Give that in env.reward_kwargs.")

    def _is_factory(self, function: Callable[..., Any]) -> bool:
        """Whether it is to be called once with the settings, and then gives the reward function."""
        if inspect.isclass(function):
            return True
        reads_samples = not {*ALWAYS_GIVEN, ENVIRONMENTS}.isdisjoint(inspect.signature(function).parameters)
        has_all_it_needs = set(functions.required(function)) <= self.kwargs.keys()
        return has_all_it_needs and not reads_samples and not functions.takes_any(function)

    def _made_by(self, factory: Callable[..., Any]) -> Callable[..., Any]:
        key = repr((self.name, self.kwargs))
        if key not in _made:
            try:
                made = factory(**self.kwargs)
            except Exception as error:
                raise UserError(f"Calling it with env.reward_kwargs raised {type(error).__name__}: {error}") from None
            if not callable(made):
                raise UserError("It takes no completions, and does not return a reward function either.")
            _made[key] = made
        return _made[key]


def rewards_of(config: EnvConfig) -> dict[str, Reward]:
    """Returns the entries of `env.rewards` but the judge, by name."""
    return {
        name: Reward(name, config.reward_kwargs.get(functions.short_name(name), {}))
        for name in config.rewards
        if name != JUDGE
    }
