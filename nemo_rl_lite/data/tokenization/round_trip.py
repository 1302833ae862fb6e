"""Proves that the tokenizer gives back the text that it is given."""

import re
import unicodedata

import tokenizers

from nemo_rl_lite.data.chat.special_tokens import BREAK, any_of
from nemo_rl_lite.data.row import Row
from nemo_rl_lite.errors import UserError

OPT_OUT = "lost_text"
"""The entry of `data.leave_out` that accepts a loss."""
PROBES = (
    "An elephant is big.\nSo is a whale , isn't it ?",
    "def f(x):\n\tif x:\n        return  1234567 + 0.5\r\n\n\nDone",
)
"""Of spacing and letter case. Other characters are each tried when a row first has them."""
WIDE_PROBES = (*PROBES, " a", "\n\nWe'LL see:  \n", "naïve café, Ελλάδα, Привет, 你好，世界, हिन्दी, x² ½ 🙂")  # noqa: RUF001


def given_back(backend: tokenizers.Tokenizer, text: str) -> str:
    return backend.decode(backend.encode(text, add_special_tokens=False).ids, skip_special_tokens=False)


def first_loss(backend: tokenizers.Tokenizer, text: str) -> str | None:
    """How the text changes, if it does. Composed accents, and white space at its ends, are the same text."""
    given, back = (unicodedata.normalize("NFC", one).strip() for one in (text, given_back(backend, text)))
    if given == back:
        return None
    alike = next((at for at, (a, b) in enumerate(zip(given, back, strict=False)) if a != b), len(back))
    start = max(alike - 20, 0)
    return f"{given[start : start + 50]!r} comes back as {back[start : start + 50]!r}"


class RoundTrip:
    """Costs next to nothing for a tokenizer that passes the probes. With any other, each row is decoded again."""

    def __init__(self, backend: tokenizers.Tokenizer, accepts_loss: bool) -> None:
        self._backend, self._accepts_loss = backend, accepts_loss
        self._is_doubted = any(first_loss(backend, probe) for probe in PROBES)
        self._added = re.compile(any_of([token.content for token in backend.get_added_tokens_decoder().values()]))
        self._sound = {BREAK}
        lost = [code for code in range(128) if first_loss(backend, f"a{chr(code)}a")]
        self._safe_ascii = bytes(code for code in range(128) if code not in lost)

    def check(self, text: str, row: Row) -> None:
        if self._is_doubted:
            for piece in self._added.split(text):
                if loss := first_loss(self._backend, piece.replace(BREAK, "")):
                    return self._lose(loss, row)
        elif (others := text.encode().translate(None, self._safe_ascii).decode()) and not self._sound.issuperset(
            others
        ):
            for character in sorted(set(others) - self._sound):
                if not (loss := first_loss(self._backend, f"a{character}a")):
                    self._sound.add(character)
                elif unicodedata.category(character).startswith("C"):  # nothing that a reader would miss
                    row.note("the tokenizer has no token for an unprintable character, which is left out", True)
                else:
                    self._lose(loss, row)
        return None

    def _lose(self, loss: str, row: Row) -> None:
        if not self._accepts_loss:
            raise UserError(
                f"The tokenizer does not give back what it is given: {loss}. "
                f"Set policy.tokenizer.name to the model's own tokenizer, or data.leave_out=[{OPT_OUT}] to accept this."
            )
        row.note(f"the tokenizer changes some text, and {OPT_OUT!r} is accepted (data.leave_out)")
