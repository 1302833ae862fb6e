"""The common form into which every dataset format is parsed, and the notes that are kept about a row."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

type Message = dict[str, Any]


def as_messages(text: str | list[Message], role: str) -> list[Message]:
    """A string stands for one turn of this role."""
    return [{"role": role, "content": text}] if isinstance(text, str) else text


class Note(NamedTuple):
    """A note on something that was done to a row. The run's summary counts the rows that have each note."""

    text: str
    is_warning: bool = False
    new_in_v2: bool = False
    """Whether a cache of format 1 holds different tokens for such a row."""


class DropRow(Exception):
    """Raised for a row that has nothing to learn from. The row is counted as dropped, with this note."""

    def __init__(self, note: Note | None = None) -> None:
        self.note = note


@dataclass
class Row:
    """One dataset example, after parsing and before tokenising."""

    prompt: str | list[Message]
    """A conversation to sample from lacks its last reply. One to train on is all in `reply`, so each turn trains."""
    reply: str | list[Message] = ""
    rejected: str | list[Message] = field(default="", kw_only=True)
    """In a preference pair, the reply that is worse than `reply`."""
    is_text: bool = False
    """Plain text to train on, which is in `reply`."""
    system: str = ""
    variables: dict[str, Any] = field(default_factory=dict)
    """For the template: `tools`, and the row's own `chat_template_kwargs`."""
    columns: dict[str, Any] = field(default_factory=dict)
    """For reward functions."""
    template_flags: dict[str, Any] = field(default_factory=dict)
    """Columns such as `enable_thinking`, which are variables for a template that reads them."""
    history: list[Message] = field(default_factory=list)
    """Turns before the prompt. SFT trains their replies too."""
    reasoning: str = ""
    """The reasoning that goes with a `reply` that is a string."""
    pretokenized: tuple[list[int], bytearray] | None = None
    """Tokens and their mask, for a row that comes with them."""
    environment: str | None = None
    """The name in `env.environment` of what plays the row."""
    used: set[str] = field(default_factory=set)
    """The columns that decide its tokens."""
    notes: set[Note] = field(default_factory=set)

    def note(self, text: str, *, new_in_v2: bool = False) -> None:
        self.notes.add(Note(text, is_warning=False, new_in_v2=new_in_v2))

    def warn(self, text: str, *, new_in_v2: bool = False) -> None:
        self.notes.add(Note(text, is_warning=True, new_in_v2=new_in_v2))
