"""A message, with what the renderer knows about it."""

from dataclasses import dataclass

from nemo_rl_lite.data.row import Message
from nemo_rl_lite.replies.reasoning import CLOSING, OPENING

SYSTEM_ROLES = ("system", "developer")
TOOL_ROLES = ("tool", "ipython")


@dataclass(slots=True)
class Turn:
    """One message of a conversation that is being rendered."""

    message: Message
    number: int
    """Its place in the row, from 1, for messages to the user."""
    is_trained: bool = False
    preamble: str = ""
    """Text beside its calls that the template does not write."""

    @property
    def role(self) -> str:
        return self.message["role"]

    @property
    def calls(self) -> list[Message]:
        return self.message.get("tool_calls", [])

    def split(self) -> tuple[str | None, str]:
        """Splits a reply's text into the reasoning that it begins with, if any, and the rest."""
        content = self.message["content"]
        closing = CLOSING.search(content) if self.role == "assistant" else None
        if not closing:
            return None, content
        reasoning = content[: closing.start()].lstrip()
        if opening := OPENING.match(reasoning):
            reasoning = reasoning[opening.end() :]
        return reasoning, content[closing.end() :]
