"""The errors that the command reports without a traceback of its own."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass


class UserError(ValueError):
    """A mistake in settings or data. The message names the cause, and the exit status is 2."""


class UnsupportedModel(UserError):
    """A model that a backend would not compute rightly."""


class RunError(RuntimeError):
    """A run that cannot go on. The command prints the message alone and exits with status 1."""


class WorkerError(RunError):
    """A worker raised, died or hung."""


class WorkerLost(WorkerError):
    """A worker died or hung, and so takes no more calls."""


class Stopped(RunError):
    """A run that was asked to stop before its end."""


class Saved(Stopped):
    """A stopped run that has made progress, and has a checkpoint of it."""


def exit_status(work: Callable[[], object]) -> int:
    """Runs `work` and returns the exit status. Prints the message if it fails in a way that we know."""
    try:
        work()
    except (UserError, RunError) as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 1
    return 0


@dataclass(frozen=True)
class ConfigIssue:
    """A setting that is wrong: its key and value, the rule that it breaks, and how to mend it."""

    key: str
    value: object
    rule: str
    fix: str

    def __str__(self) -> str:
        return f"{self.key} = {as_text(self.value)}\n    {self.rule}\n    Fix: {self.fix}"


Mistake = ConfigIssue
"""A released name, which users' code may import."""


class SettingsError(UserError):
    """All that is wrong with a run's settings."""

    def __init__(self, mistakes: Iterable[ConfigIssue]) -> None:
        self.mistakes = list(mistakes)
        super().__init__(self.mistakes)

    def __str__(self) -> str:
        count = len(self.mistakes)
        heading = "1 mistake in the settings:" if count == 1 else f"{count} mistakes in the settings:"
        return "\n\n".join([heading, *(f"  {mistake}" for mistake in self.mistakes)])


def as_text(value: object) -> str:
    """Returns the value as a user would type it, cut short if it is long."""
    if value is None:
        return "null"
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if len(text) <= 200 else f"{text[:200]}..."
