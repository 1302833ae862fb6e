"""A message on its way through the template."""

from dataclasses import dataclass

from nemo_rl_lite.data.row import Message
from nemo_rl_lite.replies.reasoning import CLOSING, OPENING

INSTRUCTIONS, RESULTS = ("system", "developer"), ("tool", "ipython")


@dataclass(slots=True)
class Turn:
    message: Message
    number: int
    """Its place in the row, from 1, for messages to the user."""
    is_trained: bool = False
    aside: str = ""
    """Text beside its calls that the template does not write."""

    @property
    def role(self) -> str:
        return self.message["role"]

    @property
    def calls(self) -> list[Message]:
        return self.message.get("tool_calls", [])

    def split(self) -> tuple[str | None, str]:
        """The reasoning that a reply's text begins with, if it does, and the rest."""
        content = self.message["content"]
        if self.role != "assistant" or not (closing := CLOSING.search(content)):
            return None, content
        reasoning = content[: closing.start()].lstrip()
        opening = OPENING.match(reasoning)
        return reasoning[opening.end() :] if opening else reasoning, content[closing.end() :]
