"""Keeps Python's collector from walking, again and again, through the objects of imported libraries."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

COMMAND_THRESHOLD = 10_000
"""New objects between two collections. At Python's own 700, a run's start sets off over 500."""


@contextmanager
def exempt_from_collection() -> Iterator[None]:
    """For imports, whose objects live for ever: the collector skips them, now and later. That saves a fifth.

    In a fork, a collection would also copy every page that it visits.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def collect_less_often() -> None:
    """Only for a process that is ours. It also skips the collections at exit, which free nothing that we need freed."""
    gc.set_threshold(COMMAND_THRESHOLD)
    atexit.register(gc.freeze)
