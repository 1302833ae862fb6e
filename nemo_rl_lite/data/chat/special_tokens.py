"""Keeps what looks like a control token as text.

A break goes into the marker before the template writes it, so that the tokenizer does not match it. The tokenizer's
normaliser then takes the break out again. The breaks are characters that Unicode keeps out of all text.
"""

import json
import re
from collections.abc import Collection
from typing import Any

import tokenizers

BREAK = "\ufdd2"
_HIDDEN = "\ufdd3"


def any_of(tokens: Collection[str]) -> str:
    """A pattern for these tokens. Those that are only white space mark nothing."""
    return "|".join(re.escape(token) for token in sorted(tokens, key=len, reverse=True) if token.strip()) or "(?!)"


class TokenEscaper:
    def __init__(self, tokens: Collection[str]) -> None:
        self._tokens = [token for token in tokens if len(token.strip()) > 1]
        self._pattern = re.compile(any_of(self._tokens))
        # With thousands of reserved tokens, this rules out most texts much sooner.
        self._starts = re.compile(any_of({token[:2] for token in self._tokens}))

    def first_in(self, text: str) -> str | None:
        start = self._starts.search(text)
        found = start and self._pattern.search(text, start.start())
        return found.group() if found else None

    def as_text(self, value: Any, found: set[str]) -> Any:
        """Any text in `value`, with its markers broken. They are added to `found`."""
        if isinstance(value, str):
            while marker := self.first_in(value):
                found.add(marker)
                value = value.replace(marker, marker[0] + BREAK + marker[1:])
            return value
        if isinstance(value, dict):
            return {self.as_text(key, found): self.as_text(item, found) for key, item in value.items()}
        return [self.as_text(item, found) for item in value] if isinstance(value, list) else value


def that_mends_breaks(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    description = json.loads(backend.to_str())
    for token in description["added_tokens"]:
        token["normalized"] = False  # or it would be matched after the break is gone
    mend = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
    description["normalizer"] = {"type": "Sequence", "normalizers": [mend, *filter(None, [description["normalizer"]])]}
    return tokenizers.Tokenizer.from_str(json.dumps(description))


def hidden(tag: str) -> str:
    """A template does not see this as the tag, and `restored` brings it back for the tokenizer."""
    return tag[0] + _HIDDEN + tag[1:]


def restored(text: str) -> str:
    return text.replace(_HIDDEN, "")
