"""From what tools and environments say to tokens. Their text stays text, whatever special token it quotes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from nemo_rl_lite.config.data import DataConfig
from nemo_rl_lite.data.chat.special_tokens import ESCAPE
from nemo_rl_lite.data.prompt import Prompt
from nemo_rl_lite.data.row import Message, Row
from nemo_rl_lite.data.tokenization.encoder import Encoder
from nemo_rl_lite.data.tokenization.tokenizer import Tokenizer


class ObservationWriter:
    """Writes only what is new. The tokens before it stay as they are, even where the template would rewrite them."""

    def __init__(self, tokenizer: Tokenizer, max_length: int, data: DataConfig) -> None:
        self._tokenizer = tokenizer
        self._template = tokenizer.template
        self._max_length = max_length
        self._data = data

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder.for_data(self._tokenizer, self._max_length, self._data)

    def quotes_a_token(self, text: str) -> bool:
        return ESCAPE in self._escaped(text)

    def with_opening(self, prompt: Prompt, text: str) -> Prompt:
        """Returns the prompt with what `reset` has returned at the end of its last user message."""
        row = replace(_row_of(prompt), prompt=_appended(prompt.content, self._escaped(text)))
        return replace(prompt, tokens=np.array(self._encoder.prompt(row)), content=_appended(prompt.content, text))

    def after_calls(self, prompt: Prompt, results: Sequence[tuple[str, str]]) -> list[int]:
        """Returns the tokens between a turn with calls and the next reply. A result is a tool's name and its text."""
        assert self._template
        escaped = [(self._escaped(name), self._escaped(text)) for name, text in results]
        return self._encoder.text(self._template.after_calls(escaped, **self._variables(prompt)))

    def after_reply(self, prompt: Prompt, last_token: int, text: str) -> list[int]:
        """Returns the tokens between a reply and the next, with `text` as the user's turn.

        If the model did not end its turn, as when the length limit cut it off, they begin by ending it.
        """
        if not self._template:
            return self._encoder.text(self._escaped(text))
        tokens = self._encoder.text(self._template.after_reply(self._escaped(text), **self._variables(prompt)))
        ends = {self._tokenizer.backend.token_to_id(token) for token in self._template.ends_of_turn}
        if last_token not in ends:
            return tokens
        written_end = next((index for index, token in enumerate(tokens) if token in ends), -1)
        return tokens[written_end + 1 :]

    def _escaped(self, text: str) -> str:
        return self._tokenizer.tags.escape(text, set())

    def _variables(self, prompt: Prompt) -> dict[str, Any]:
        return self._encoder.variables(_row_of(prompt))


def _row_of(prompt: Prompt) -> Row:
    return Row(prompt.content, **prompt.start["rendered"]) if prompt.start else Row(prompt.content)


def _appended(content: str | list[Message], text: str) -> str | list[Message]:
    if isinstance(content, str):
        return content + text
    users = [index for index, message in enumerate(content) if message["role"] == "user"]
    if not users:
        return [*content, {"role": "user", "content": text}]
    messages = list(content)
    messages[users[-1]] = content[users[-1]] | {"content": content[users[-1]]["content"] + text}
    return messages
