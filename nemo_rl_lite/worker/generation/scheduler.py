"""Decides which rows decode and which pages of the KV cache they own. Plain Python: no tensor, no device.

A prompt, less its last token, is stored once for its group. A row's own tokens start with that last token, on a
fresh page. Pages are taken as rows grow; when they run out, the youngest row gives its pages back and waits.
Finished rows and unused prompts keep their pages until others need them, so a later turn finds them still there.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from nemo_rl_lite.planning.layout import PAGE_TOKENS, pages_for
from nemo_rl_lite.protocol.types import Request

SPARE_PAGE = 0
"""Belongs to no row. The rows that pad a decode step write here."""
HEADROOM_PAGES = 2
"""Left for each running row when another is let in, so that it is not put out again at once."""


@dataclass(eq=False)
class SharedPrompt:
    tokens: np.ndarray
    pages: list[int] = field(default_factory=list)
    rows: set["SequenceState"] = field(default_factory=set)
    """Those that hold pages."""
    experts: np.ndarray | None = None
    """If routing is replayed: those of its tokens."""


@dataclass(eq=False)
class SequenceState:
    request: Request
    prompt: SharedPrompt
    tokens: list[int]
    """The prompt's last token, earlier turns, and what this turn has sampled."""
    table: np.ndarray
    """The prompt's pages and then its own."""
    logprobs: list[float] = field(default_factory=list)
    routes: list[float] = field(default_factory=list)
    experts: list[np.ndarray] = field(default_factory=list)
    """If routing is replayed: those of each token that has been fed."""
    stopped: bool = False
    cached: int = 0
    """How many of `tokens` are in the cache."""
    pages: list[int] = field(default_factory=list)

    @property
    def remaining(self) -> int:
        return 0 if self.stopped else self.request.max_new_tokens - len(self.logprobs)

    @property
    def sampled(self) -> list[int]:
        return self.tokens[len(self.tokens) - len(self.logprobs) :]


class Scheduler:
    def __init__(self, pages: int, max_rows: int, table_width: int) -> None:
        self.max_rows, self.table_width = max_rows, table_width
        self.free = list(range(pages - 1, SPARE_PAGE, -1))
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        self._finished: dict[int, SequenceState] = {}
        self._prompts: dict[int, SharedPrompt] = {}
        self._unused: dict[SharedPrompt, None] = {}

    def add(self, requests: Sequence[Request]) -> list[SequenceState]:
        rows = []
        for request in requests:
            prompt = self._prompts.setdefault(request.group, SharedPrompt(request.prompt[:-1]))
            tokens = [int(request.prompt[-1]), *request.history]
            row = self._finished.pop(request.seed, None) or SequenceState(
                request, prompt, [], np.zeros(self.table_width, np.int32)
            )
            assert row.prompt is prompt and tokens[: row.cached] == row.tokens[: row.cached]
            row.request, row.tokens, row.logprobs, row.routes, row.stopped = request, tokens, [], [], False
            rows.append(row)
        self.waiting.extend(sorted(rows, key=lambda row: row.request.group))
        return rows

    def schedule(self, steps: int) -> list[SharedPrompt]:
        """Gives every running row the pages for `steps` more tokens. Returns the prompts to compute first."""
        for row in self.running:
            if not row.remaining:
                self._finished[row.request.seed] = row
        self.running = [row for row in self.running if row.remaining]
        index = 0
        while index < len(self.running):
            row = self.running[index]
            if self._reclaim(self._lacks(row, steps)):
                self._grow(row, steps)
                index += 1
            else:
                self.waiting.appendleft(self.running.pop())
                self._release(self.waiting[0])
        fresh = []
        while self.waiting and len(self.running) < self.max_rows:
            row, prompt = self.waiting[0], self.waiting[0].prompt
            prompt_pages = pages_for(len(prompt.tokens)) - len(prompt.pages)
            needed = prompt_pages + self._lacks(row, steps) + HEADROOM_PAGES * len(self.running)
            if not self._reclaim(needed, sparing=row):
                assert self.running, "The plan's cache holds at least one whole row."
                break
            if prompt_pages:
                prompt.pages = [self.free.pop() for _ in range(prompt_pages)]
                fresh.append(prompt)
            row.table[: len(prompt.pages)] = prompt.pages
            prompt.rows.add(row)
            self._unused.pop(prompt, None)
            self._grow(row, steps)
            self.running.append(self.waiting.popleft())
        return fresh

    def _lacks(self, row: SequenceState, steps: int) -> int:
        return max(0, pages_for(len(row.tokens) - 1 + steps) - len(row.pages))

    def _grow(self, row: SequenceState, steps: int) -> None:
        for _ in range(self._lacks(row, steps)):
            row.table[len(row.prompt.pages) + len(row.pages)] = page = self.free.pop()
            row.pages.append(page)

    def _release(self, row: SequenceState) -> None:
        self.free += row.pages
        row.pages, row.cached = [], 0
        row.prompt.rows.discard(row)
        if not row.prompt.rows:
            self._unused[row.prompt] = None

    def _reclaim(self, pages: int, sparing: SequenceState | None = None) -> bool:
        """Takes pages from what is not running, until that many are free."""
        while len(self.free) < pages:
            if prompt := next((other for other in self._unused if not sparing or other is not sparing.prompt), None):
                del self._unused[prompt]
                self.free += prompt.pages
                prompt.pages = []
            elif self._finished:
                self._release(self._finished.pop(next(iter(self._finished))))
            elif row := next((other for other in reversed(self.waiting) if other.pages and other is not sparing), None):
                self._release(row)
            else:
                return False
        return True


def slots(pages: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return pages.astype(np.int64) * PAGE_TOKENS + positions % PAGE_TOKENS
