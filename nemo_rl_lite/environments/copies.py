"""Finished environments for the rewards that take `environments`, as TRL's do. Those run in another process."""

import pickle
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from nemo_rl_lite.environments.definition import Definition

MAX_ATTRIBUTE_BYTES = 2**20


@dataclass(frozen=True)
class Copy:
    """Those of an instance's attributes that can be pickled. The driver passes it on unopened."""

    definition: Definition
    attributes: dict[str, bytes | None]
    """None for one that was left behind."""

    @classmethod
    def of(cls, instance: Any, definition: Definition) -> "Copy":
        state: Any = object.__getstate__(instance)
        in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
        attributes = (in_dict or {}) | (in_slots or {})
        return cls(definition, {name: _pickled(value) for name, value in attributes.items()})

    def restore(self) -> Any:
        """Returns an instance with the class's methods, made without `__init__`."""
        original = self.definition.environment_class
        members: dict[str, Any] = {name: _left_behind(name) for name, value in self.attributes.items() if not value}
        members["__del__"] = lambda _: None  # what it would clean up belongs to the original
        instance: Any = object.__new__(type(original.__name__, (original,), members))
        for name, value in self.attributes.items():
            if value:
                object.__setattr__(instance, name, pickle.loads(value))
        return instance


def _pickled(value: Any) -> bytes | None:
    with suppress(Exception):  # an object's own `__reduce__` can raise anything
        pickled = pickle.dumps(value)
        if len(pickled) <= MAX_ATTRIBUTE_BYTES:
            return pickled
    return None


def _left_behind(name: str) -> property:
    """Not an `AttributeError`, which `getattr` with a default would turn into a score."""

    def refuse(_: Any) -> NoReturn:
        raise RuntimeError(
            f"A reward gets a copy of the environment, and {name!r} cannot be pickled or is over 1 MiB. "
            "Score in the environment's get_reward instead."
        )

    return property(refuse)
