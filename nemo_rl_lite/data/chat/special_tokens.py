"""Escapes special tokens that a row quotes, so that they are tokenised as ordinary text.

An escape character goes into the token's text before the template renders it, so that the tokenizer does not match the
token. The tokenizer's normaliser then removes the character. It is a Unicode noncharacter, which no real text holds.
"""

import json
import re
from collections.abc import Collection
from typing import Any

import tokenizers

ESCAPE = "\ufdd2"
_HIDDEN = "\ufdd3"


def any_of(tokens: Collection[str]) -> str:
    """Returns a regular expression for any of these tokens, except those that are only white space."""
    return "|".join(re.escape(token) for token in sorted(tokens, key=len, reverse=True) if token.strip()) or "(?!)"


class TokenEscaper:
    """Finds and escapes the text of a set of tokens."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._tokens = [token for token in tokens if len(token.strip()) > 1]
        self._pattern = re.compile(any_of(self._tokens))
        # With thousands of reserved tokens, this rules out most texts much sooner.
        self._starts = re.compile(any_of({token[:2] for token in self._tokens}))

    def first_in(self, text: str) -> str | None:
        start = self._starts.search(text)
        found = start and self._pattern.search(text, start.start())
        return found.group() if found else None

    def escape(self, value: Any, found: set[str]) -> Any:
        """Returns `value` with the tokens escaped in all its strings, and adds those tokens to `found`."""
        if isinstance(value, str):
            while token := self.first_in(value):
                found.add(token)
                value = value.replace(token, token[0] + ESCAPE + token[1:])
            return value
        if isinstance(value, dict):
            return {self.escape(key, found): self.escape(item, found) for key, item in value.items()}
        return [self.escape(item, found) for item in value] if isinstance(value, list) else value


def with_unescaping(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Returns a copy of the tokenizer that removes `ESCAPE` after it has matched the special tokens."""
    description = json.loads(backend.to_str())
    for token in description["added_tokens"]:
        token["normalized"] = False  # or it would be matched after the escape is gone
    normalizers = [{"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}]
    if description["normalizer"]:
        normalizers.append(description["normalizer"])
    description["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
    return tokenizers.Tokenizer.from_str(json.dumps(description))


def hide_tag(tag: str) -> str:
    """Hides a tag from the template. `unhide_tags` brings it back for the tokenizer."""
    return tag[0] + _HIDDEN + tag[1:]


def unhide_tags(text: str) -> str:
    return text.replace(_HIDDEN, "")
