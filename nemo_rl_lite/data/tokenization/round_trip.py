"""Checks that decoding gives back the text that was encoded."""

import re
import unicodedata

import tokenizers

from nemo_rl_lite.data.chat.special_tokens import ESCAPE, any_of
from nemo_rl_lite.data.row import Row
from nemo_rl_lite.errors import UserError

OPT_OUT = "lost_text"
"""The entry of `data.leave_out` that accepts a loss."""
PROBES = (
    "An elephant is big.\nSo is a whale , isn't it ?",
    "def f(x):\n\tif x:\n        return  1234567 + 0.5\r\n\n\nDone",
)
"""Probes of spacing and letter case. Any other character is tried when a row first has it."""
WIDE_PROBES = (*PROBES, " a", "\n\nWe'LL see:  \n", "naïve café, Ελλάδα, Привет, 你好，世界, हिन्दी, x² ½ 🙂")  # noqa: RUF001


def round_trip(backend: tokenizers.Tokenizer, text: str) -> str:
    return backend.decode(backend.encode(text, add_special_tokens=False).ids, skip_special_tokens=False)


def first_difference(backend: tokenizers.Tokenizer, text: str) -> str | None:
    """How the text changes, if it does. Composed accents, and white space at its ends, are the same text."""
    given = unicodedata.normalize("NFC", text).strip()
    back = unicodedata.normalize("NFC", round_trip(backend, text)).strip()
    if given == back:
        return None
    alike = next((at for at, (a, b) in enumerate(zip(given, back, strict=False)) if a != b), len(back))
    start = max(alike - 20, 0)
    return f"{given[start : start + 50]!r} comes back as {back[start : start + 50]!r}"


class RoundTripChecker:
    """Checks each row's text. It decodes whole rows only if the tokenizer fails the probes, and else new characters."""

    def __init__(self, backend: tokenizers.Tokenizer, accepts_loss: bool) -> None:
        self._backend = backend
        self._accepts_loss = accepts_loss
        self._fails_probes = any(first_difference(backend, probe) for probe in PROBES)
        self._added = re.compile(any_of([token.content for token in backend.get_added_tokens_decoder().values()]))
        self._safe_ascii = bytes(code for code in range(128) if not first_difference(backend, f"a{chr(code)}a"))
        self._safe_characters = {ESCAPE}

    def check(self, text: str, row: Row) -> None:
        if self._fails_probes:
            self._check_whole(text, row)
            return
        others = text.encode().translate(None, self._safe_ascii).decode()
        if self._safe_characters.issuperset(others):
            return
        for character in sorted(set(others) - self._safe_characters):
            difference = first_difference(self._backend, f"a{character}a")
            if not difference:
                self._safe_characters.add(character)
            elif unicodedata.category(character).startswith("C"):  # nothing that a reader would miss
                row.warn("the tokenizer has no token for an unprintable character, which is left out")
            else:
                self._refuse_or_note(difference, row)

    def _check_whole(self, text: str, row: Row) -> None:
        for piece in self._added.split(text):
            if difference := first_difference(self._backend, piece.replace(ESCAPE, "")):
                self._refuse_or_note(difference, row)
                return

    def _refuse_or_note(self, difference: str, row: Row) -> None:
        if not self._accepts_loss:
            raise UserError(
                f"The tokenizer does not give back what it is given: {difference}. "
                f"Set policy.tokenizer.name to the model's own tokenizer, or data.leave_out=[{OPT_OUT}] to accept this."
            )
        row.note(f"the tokenizer changes some text, and {OPT_OUT!r} is accepted (data.leave_out)")
