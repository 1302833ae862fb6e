"""The one form that rows of every shape take, and what can be said about a row."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

type Message = dict[str, Any]


class Note(NamedTuple):
    """Something that was done to a row. The summary counts the rows of each."""

    text: str
    is_warning: bool = False
    is_new: bool = False
    """Caches of format 1 hold other tokens for such a row."""


class DropRow(Exception):
    """The row has nothing to learn from. It is counted, with this remark."""

    def __init__(self, remark: Note | None = None) -> None:
        self.remark = remark


@dataclass
class Row:
    prompt: str | list[Message]
    """In GRPO a conversation comes without its last reply. In SFT it is all in `reply`, so that each turn trains."""
    reply: str | list[Message] = ""
    is_text: bool = False
    """Plain text to train on, which is in `reply`."""
    system: str = ""
    variables: dict[str, Any] = field(default_factory=dict)
    """For the template: `tools`, and the row's own `chat_template_kwargs`."""
    columns: dict[str, Any] = field(default_factory=dict)
    """For reward functions."""
    switches: dict[str, Any] = field(default_factory=dict)
    """Columns such as `enable_thinking`, which are variables for a template that reads them."""
    history: list[Message] = field(default_factory=list)
    """Turns before the prompt. SFT trains their replies too."""
    reasoning: str = ""
    """Of a `reply` that is a string."""
    tokenised: tuple[list[int], bytearray] | None = None
    """Tokens and their mask, for a row that comes with them."""
    used: set[str] = field(default_factory=set)
    """The columns that decide its tokens."""
    remarks: set[Note] = field(default_factory=set)

    def note(self, text: str, is_warning: bool = False, is_new: bool = False) -> None:
        self.remarks.add(Note(text, is_warning, is_new))
