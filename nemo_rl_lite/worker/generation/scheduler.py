"""Decides which sequences decode and which pages of the KV cache they own. Plain Python: no tensor, no device.

A prompt, less its last token, is stored once for its group. A sequence's own tokens start with that last token, on a
fresh page. Pages are taken as sequences grow; when they run out, the youngest is preempted: it frees its pages and
waits. Finished sequences and unused prompts keep their pages until others need them, so a later turn finds them.

In a model with recurrent layers, whoever holds pages also holds one slot for its state, and these can run out too.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import numpy as np

from nemo_rl_lite.planning.layout import PAGE_TOKENS, pages_for
from nemo_rl_lite.protocol.types import Request

SPARE_PAGE = 0
"""The page that belongs to no sequence. A decode step's padding writes here."""
HEADROOM_PAGES = 2
"""Pages left for each running sequence when another is admitted, so that this one is not preempted at once."""


@dataclass(eq=False)
class SharedPrompt:
    """A group's prompt without its last token, which is cached once for all its sequences."""

    tokens: np.ndarray
    pages: list[int] = field(default_factory=list)
    state_slot: int | None = None
    users: set["SequenceState"] = field(default_factory=set)
    """The prompt's sequences that hold pages."""
    experts: np.ndarray | None = None
    """If routing is replayed: the experts of its tokens."""


@dataclass(eq=False)
class SequenceState:
    """One sequence, over all its turns."""

    request: Request
    prompt: SharedPrompt
    page_table: np.ndarray
    """The prompt's pages and then its own."""
    pages: list[int] = field(default_factory=list)
    state_slot: int | None = None
    tokens: list[int] = field(default_factory=list)
    """The prompt's last token, earlier turns, and what this turn has sampled."""
    cached: int = 0
    """How many of `tokens` are in the KV cache, and in the recurrent state."""
    logprobs: list[float] = field(default_factory=list)
    route_hashes: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    experts: list[np.ndarray] = field(default_factory=list)
    """If routing is replayed: the experts of each token that has been fed."""
    stopped: bool = False

    @property
    def remaining(self) -> int:
        return 0 if self.stopped else self.request.max_new_tokens - len(self.logprobs)

    @property
    def sampled(self) -> list[int]:
        return self.tokens[len(self.tokens) - len(self.logprobs) :]

    def start_turn(self, request: Request) -> None:
        tokens = [int(request.prompt[-1]), *np.asarray(request.history).tolist()]
        assert tokens[: self.cached] == self.tokens[: self.cached]
        self.request = request
        self.tokens = tokens
        self.logprobs = []
        self.route_hashes = []
        self.versions = []
        self.stopped = False


class Scheduler:
    """Continuous batching over a paged KV cache, with preemption by recompute."""

    def __init__(self, pages: int, max_sequences: int, table_width: int, state_slots: int = 0) -> None:
        self.max_sequences = max_sequences
        self.table_width = table_width
        self.free_pages = list(range(pages - 1, SPARE_PAGE, -1))
        self.has_states = state_slots > 0
        self.free_slots = list(reversed(range(state_slots)))
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        self._finished: dict[int, SequenceState] = {}
        """By seed, oldest first."""
        self._prompts: WeakValueDictionary[int, SharedPrompt] = WeakValueDictionary()
        """By group, for as long as it has pages or sequences. A sampler that runs apart may never start afresh."""
        self._unused_prompts: dict[SharedPrompt, None] = {}
        """An ordered set, oldest first."""

    def add(self, requests: Sequence[Request]) -> list[SequenceState]:
        """Queues requests. One with the seed of a finished sequence is that sequence's next turn."""
        self._retire_finished()
        sequences = []
        for request in requests:
            sequence = self._finished.pop(request.seed, None)
            if sequence is None:
                prompt = self._prompts.setdefault(request.group, SharedPrompt(request.prompt[:-1]))
                sequence = SequenceState(request, prompt, np.zeros(self.table_width, np.int32))
            assert sequence.request.group == request.group
            sequence.start_turn(request)
            sequences.append(sequence)
        by_group = sorted(sequences, key=lambda sequence: sequence.request.group)
        # One that holds pages goes first, or else those ahead of it would evict them.
        self.waiting.extendleft(sequence for sequence in reversed(by_group) if sequence.pages)
        self.waiting.extend(sequence for sequence in by_group if not sequence.pages)
        return sequences

    def drop(self, seeds: Sequence[int]) -> None:
        """Frees the pages of finished sequences that will have no later turn."""
        self._retire_finished()
        for seed in seeds:
            if seed in self._finished:
                self._release(self._finished.pop(seed))

    def schedule(self, steps: int) -> list[SharedPrompt]:
        """Gives every running sequence the pages for `steps` more tokens. Returns the prompts to prefill first."""
        self._retire_finished()
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if self._reclaim(self._missing_pages(sequence, steps)):
                self._grow(sequence, steps)
                index += 1
            else:
                self._preempt_youngest()
        return self._admit_waiting(steps)

    def _retire_finished(self) -> None:
        for sequence in self.running:
            if not sequence.remaining:
                self._finished[sequence.request.seed] = sequence
        self.running = [sequence for sequence in self.running if sequence.remaining]

    def _preempt_youngest(self) -> None:
        sequence = self.running.pop()
        self.waiting.appendleft(sequence)
        self._release(sequence)

    def _admit_waiting(self, steps: int) -> list[SharedPrompt]:
        to_prefill = []
        while self.waiting and len(self.running) < self.max_sequences:
            sequence = self.waiting[0]
            prompt = sequence.prompt
            prompt_pages = pages_for(len(prompt.tokens)) - len(prompt.pages)
            needed = prompt_pages + self._missing_pages(sequence, steps) + HEADROOM_PAGES * len(self.running)
            stateless: list[SequenceState | SharedPrompt] = []
            if self.has_states:
                owners: list[SequenceState | SharedPrompt] = [sequence, prompt] if len(prompt.tokens) else [sequence]
                stateless = [owner for owner in owners if owner.state_slot is None]
            if not self._reclaim(needed, len(stateless), sparing=sequence):
                assert self.running, "The plan's cache holds at least one whole sequence."
                break
            for owner in stateless:
                owner.state_slot = self.free_slots.pop()
            if prompt_pages:
                prompt.pages = [self.free_pages.pop() for _ in range(prompt_pages)]
                to_prefill.append(prompt)
            sequence.page_table[: len(prompt.pages)] = prompt.pages
            prompt.users.add(sequence)
            self._unused_prompts.pop(prompt, None)
            self._grow(sequence, steps)
            self.running.append(self.waiting.popleft())
        return to_prefill

    def _missing_pages(self, sequence: SequenceState, steps: int) -> int:
        return max(0, pages_for(len(sequence.tokens) - 1 + steps) - len(sequence.pages))

    def _grow(self, sequence: SequenceState, steps: int) -> None:
        for _ in range(self._missing_pages(sequence, steps)):
            page = self.free_pages.pop()
            sequence.page_table[len(sequence.prompt.pages) + len(sequence.pages)] = page
            sequence.pages.append(page)

    def _release(self, sequence: SequenceState) -> None:
        self._free(sequence)
        sequence.cached = 0
        sequence.prompt.users.discard(sequence)
        if not sequence.prompt.users:
            self._unused_prompts[sequence.prompt] = None

    def _free(self, owner: SequenceState | SharedPrompt) -> None:
        self.free_pages += owner.pages
        owner.pages = []
        if owner.state_slot is not None:
            self.free_slots.append(owner.state_slot)
            owner.state_slot = None

    def _reclaim(self, pages: int, state_slots: int = 0, sparing: SequenceState | None = None) -> bool:
        """Evicts what is not running until that many pages and slots are free. Returns false if that cannot be done."""
        while len(self.free_pages) < pages or len(self.free_slots) < state_slots:
            if not self._evict_one(sparing):
                return False
        return True

    def _evict_one(self, sparing: SequenceState | None) -> bool:
        """Frees an unused prompt, or else a finished sequence, or else the last waiting one that holds pages."""
        for prompt in self._unused_prompts:
            if not sparing or prompt is not sparing.prompt:
                del self._unused_prompts[prompt]
                self._free(prompt)
                return True
        if self._finished:
            oldest_seed = next(iter(self._finished))
            self._release(self._finished.pop(oldest_seed))
            return True
        for sequence in reversed(self.waiting):
            if sequence.pages and sequence is not sparing:
                self._release(sequence)
                return True
        return False


def slots(pages: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Returns each token's slot in the KV cache, from its page and its position in the page table."""
    return pages.astype(np.int64) * PAGE_TOKENS + positions % PAGE_TOKENS
