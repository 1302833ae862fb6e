"""What is added around a row's text, and how much around each reply is trained."""

import re
from dataclasses import dataclass, fields

from nemo_rl_lite.config.data import DataConfig

_NEWLINES = re.compile(r"\n*")


@dataclass(frozen=True)
class Framing:
    """The settings of these names under `data`."""

    add_bos: bool | None = None
    add_eos: bool | None = None
    add_generation_prompt: bool = True
    train_trailing_newlines: bool = False
    only_unmask_final: bool = False

    @classmethod
    def of(cls, data: DataConfig) -> "Framing":
        return cls(**{field.name: getattr(data, field.name) for field in fields(cls)})

    def trained_spans(self, text: str, replies: list[tuple[int, int]], header: str) -> list[tuple[int, int]]:
        """Returns what is trained of a rendered conversation, from where each of its replies starts and ends."""
        spans = []
        previous_end = 0
        for start, end in replies:
            header_start = text.rfind(header, previous_end, start)
            if not self.add_generation_prompt and header_start >= 0:
                start = header_start
            newlines = _NEWLINES.match(text, end)
            if self.train_trailing_newlines and newlines:
                end = newlines.end()
            spans.append((start, end))
            previous_end = end
        return spans[-1:] if self.only_unmask_final else spans


AS_THE_TEMPLATE_SAYS = Framing()
