"""Prefill against the KV cache: of an environment's text between two turns, or of a preempted sequence."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nemo_rl_lite.planning.layout import PAGE_TOKENS, pages_for, round_up
from nemo_rl_lite.planning.packing import Microbatch, Spans
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.generation.kv_cache import KVCache
from nemo_rl_lite.worker.generation.recurrent_states import PrefillRecurrence
from nemo_rl_lite.worker.generation.scheduler import SequenceState, slots
from nemo_rl_lite.worker.ops.attention import SpanAttention, kernel_for, tiled_kernel_for
from nemo_rl_lite.worker.ops.attention_context import AttentionContext, AttentionLayer, RecurrentInputs
from nemo_rl_lite.worker.ops.device import to_device
from nemo_rl_lite.worker.ops.rope import Rope

KEYS_PER_TOKEN = 8
"""Attention copies one layer's keys out of the cache. A batch reads at most this many for each token of its budget."""


@dataclass(frozen=True)
class Chunk:
    """A stretch of a sequence's own tokens. All before it are in the KV cache by the time that it runs."""

    sequence: SequenceState
    start: int
    stop: int

    @property
    def tokens(self) -> np.ndarray:
        return np.array(self.sequence.tokens[self.start : self.stop])

    @property
    def positions(self) -> np.ndarray:
        return len(self.sequence.prompt.tokens) + np.arange(self.start, self.stop)

    @property
    def key_slots(self) -> np.ndarray:
        """The slots of all tokens up to its end, from the prompt's first on."""
        prefix_length = len(self.sequence.prompt.tokens)
        suffix_start = pages_for(prefix_length) * PAGE_TOKENS
        offsets = np.r_[np.arange(prefix_length), suffix_start + np.arange(self.stop)]
        return slots(self.sequence.page_table[offsets // PAGE_TOKENS], offsets)


def chunk_batches(sequences: Sequence[SequenceState], plan: Plan) -> list[list[Chunk]]:
    """Cuts what the KV cache lacks into batches within the plan's budget. A decode step feeds each last token."""
    divisor = plan.padding.divisor
    budget = round_up(plan.prefill_tokens, divisor)
    batches: list[list[Chunk]] = []
    token_room = 0
    key_room = 0
    for sequence in sequences:
        start = sequence.cached
        end = len(sequence.tokens) - 1
        keys = len(sequence.prompt.tokens) + end
        while start < end:
            if not token_room or keys > key_room:
                batches.append([])
                token_room = budget
                key_room = KEYS_PER_TOKEN * budget
            stop = min(end, start + token_room)
            batches[-1].append(Chunk(sequence, start, stop))
            token_room -= round_up(stop - start, divisor)
            key_room -= keys
            start = stop
    return batches


class ChunkContext(AttentionContext):
    """Writes packed chunks to the KV cache, and lets each attend to all of its sequence that is there."""

    reads_kv_cache = True

    def __init__(
        self,
        chunks: Sequence[Chunk],
        batch: Microbatch,
        rope: Rope,
        kv_cache: KVCache,
        recurrence: PrefillRecurrence | None,
    ) -> None:
        plan = kv_cache.plan
        device = kv_cache.data.device
        super().__init__(to_device(batch.counts, device) if plan.model.experts else None)
        self.kv_cache = kv_cache
        self.recurrence = recurrence
        self.is_empty = not chunks
        if self.is_empty:
            return
        self.real_tokens = to_device(np.flatnonzero(batch.counts), device)
        self._real_positions = to_device(np.concatenate([chunk.positions for chunk in chunks]), device)
        self._length = len(batch.tokens)
        self.rotate = rope.at(self._real_positions)

        lengths = [chunk.stop - chunk.start for chunk in chunks]
        keys = [chunk.key_slots for chunk in chunks]
        self.new_slots = to_device(np.concatenate(_last(keys, lengths)), device)
        # A latent vector is too wide for a GPU's FlashAttention.
        kernel = tiled_kernel_for(plan) if plan.model.latent else kernel_for(plan)
        self.full = SpanAttention(_spans(lengths, keys), None, kernel, rope)
        window = plan.model.sliding_window
        if window:
            in_reach = _last(keys, [length + window - 1 for length in lengths])
            self.windowed = SpanAttention(_spans(lengths, in_reach), None, kernel, rope, window)

    @property
    def positions(self) -> Tensor:
        return self._real_positions.new_zeros(self._length).index_copy_(0, self.real_tokens, self._real_positions)

    def recur(self, inputs: RecurrentInputs) -> Tensor:
        assert self.recurrence
        return self.recurrence.outputs(inputs)

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        out = torch.zeros_like(query, memory_format=torch.contiguous_format)
        if self.is_empty:
            return out
        real = self.real_tokens
        planes = self.kv_cache.of_layer(layer.index)
        keys = planes[0]
        values = planes[-1]
        values[self.new_slots] = value[real]  # first, as MLA's cache has one plane for both
        keys[self.new_slots] = self.rotate(key[real])
        attention = self.windowed if layer.window else self.full
        out[real], _ = attention.forward(self.rotate(query[real]), keys, values, layer.sinks)
        return out


def _last(arrays: Sequence[np.ndarray], counts: Sequence[int]) -> list[np.ndarray]:
    return [array[-count:] for array, count in zip(arrays, counts, strict=True)]


def _spans(query_lengths: Sequence[int], keys: Sequence[np.ndarray]) -> Spans:
    key_lengths = np.array([len(span) for span in keys])
    return Spans(np.arange(sum(query_lengths)), np.concatenate(keys), np.array(query_lengths), key_lengths)
