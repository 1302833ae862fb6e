"""A guessing game. The secret is in the row and never in the prompt, and each wrong guess earns a hint."""

import re


class SecretWord:
    """The model has to name one of a few words. A win is worth more, the sooner it comes."""

    def reset(self, words: list[str], secret: str, hints: list[str], **_: object) -> str:
        self.words = words
        self.secret = secret
        self.hints = hints
        self.misses = 0
        return f"I am thinking of one of these: {', '.join(words)}. Guess which. Reply with one word."

    def step(self, reply: str) -> tuple[str, float, bool]:
        guesses = set(re.findall(r"[a-z]+", reply.lower())) & set(self.words)
        if guesses == {self.secret}:
            return "Yes!", 1 - 0.25 * self.misses, True
        hint = self.hints[min(self.misses, len(self.hints) - 1)]
        self.misses += 1
        verdict = "No." if len(guesses) == 1 else "Name one word of the list."
        return f"{verdict} {hint} Which is it?", 0.0, False
