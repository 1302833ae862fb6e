"""Keeps other libraries from importing their optional dependencies."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

UNUSED_BY_WORKERS = ("wandb", "tensorboard", "sklearn")
"""Megatron and transformers import these if they can, which takes over a second."""


@contextmanager
def hiding_modules(names: Iterable[str]) -> Iterator[None]:
    """Within, these modules seem not to be installed, unless they have been imported already."""
    hidden = [name for name in names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
