"""The attention contexts that fill and read the KV cache: one for prompts, and two for a decode step."""

import numpy as np
import torch
from torch import Tensor

from nemo_rl_lite.planning.layout import PAGE_TOKENS, pages_for
from nemo_rl_lite.planning.packing import Microbatch, Spans, runs
from nemo_rl_lite.worker.generation.decode_state import PREFIX_LENGTH, SUFFIX_LENGTH, TILE_SIZE
from nemo_rl_lite.worker.generation.kv_cache import KVCache, StateCache
from nemo_rl_lite.worker.generation.recurrent_states import DecodeRecurrence, PrefillRecurrence
from nemo_rl_lite.worker.generation.scheduler import slots
from nemo_rl_lite.worker.ops.attention import PackedAttentionContext, SpanAttention, tiled_kernel_for
from nemo_rl_lite.worker.ops.attention_context import AttentionContext, AttentionLayer, RecurrentInputs
from nemo_rl_lite.worker.ops.device import to_device
from nemo_rl_lite.worker.ops.rope import Rope


class PrefillContext(PackedAttentionContext):
    """Attention over packed prompts, whose real tokens go to `token_slots`. Each CP rank has prompts of its own."""

    def __init__(
        self,
        batch: Microbatch,
        rope: Rope,
        kv_cache: KVCache,
        token_slots: np.ndarray,
        recurrence: PrefillRecurrence | None,
    ) -> None:
        super().__init__(batch, rope, kv_cache.plan, cp_group=None)
        self.kv_cache = kv_cache
        self.recurrence = recurrence
        self.real_tokens = to_device(np.flatnonzero(batch.counts), kv_cache.data.device)
        self.token_slots = to_device(token_slots, kv_cache.data.device)

    def recur(self, inputs: RecurrentInputs) -> Tensor:
        assert self.recurrence
        return self.recurrence.outputs(inputs)

    def store_kv(self, layer: AttentionLayer, *planes: Tensor) -> None:
        self.kv_cache.of_layer(layer.index)[:, self.token_slots] = torch.stack(planes)[:, self.real_tokens]


class TritonDecodeContext(AttentionContext):
    """Paged attention in Triton. It reads the step from device tensors alone, so it can be captured in a graph."""

    is_decode = True
    reads_kv_cache = True
    takes_fused_qkv = True

    def __init__(
        self, state: Tensor, page_tables: Tensor, rope: Rope, kv_cache: KVCache, states: StateCache | None
    ) -> None:
        from nemo_rl_lite.worker.generation import kv_cache_kernels, paged_attention_kernels

        super().__init__()
        self.cache_kernels = kv_cache_kernels
        self.attention_kernels = paged_attention_kernels
        self.rope = rope
        self.states = states
        self.architecture = kv_cache.plan.model
        self.tiles = kv_cache.tiles
        self.starts = kv_cache.starts
        self.step = kv_cache_kernels.DecodeStep(
            anchor=kv_cache.anchor,
            cache_offset=kv_cache.offset,
            slots=kv_cache.plan.kv_cache_tokens,
            state=state,
            page_tables=page_tables,
        )

    @property
    def positions(self) -> Tensor:
        return self.step.state[PREFIX_LENGTH] + self.step.state[SUFFIX_LENGTH]

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rope = self.rope
        mla = self.architecture.latent
        if mla:
            query = self.cache_kernels.append_latent(
                self.step, self.starts[layer.index], query, key, rope.frequencies, mla, rope.attention_factor
            )
            return self._attend(layer, query, value_size=mla.rank)
        query = query.unflatten(1, (key.shape[1], -1))
        return self.attend_fused_qkv(layer, query, key, value, qk_norms=None)

    def recur(self, inputs: RecurrentInputs) -> Tensor:
        from nemo_rl_lite.worker.generation import recurrent_kernels

        states = self.states
        assert states
        return recurrent_kernels.step(
            inputs, states.recurrent, states.anchor, states.offset, states.shape[1], self.step.state
        )

    def attend_fused_qkv(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, qk_norms: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        query = self.cache_kernels.append(
            self.step,
            self.starts[layer.index],
            q=query,
            k=key,
            v=value,
            frequencies=self.rope.frequencies,
            factor=self.rope.attention_factor,
            qk_norms=qk_norms,
            epsilon=self.architecture.norm_epsilon,
        )
        return self._attend(layer, query)

    def _attend(self, layer: AttentionLayer, query: Tensor, value_size: int | None = None) -> Tensor:
        return self.attention_kernels.attend(
            self.step,
            self.starts[layer.index],
            query,
            self.tiles[layer.index],
            self.rope.softmax_scale,
            layer.window,
            layer.sinks,
            value_size,
            self.architecture.attention_soft_cap,
        )


class TorchDecodeContext(AttentionContext):
    """Paged attention by the trainer's tiled kernel, with the cache's slots for keys."""

    is_decode = True
    reads_kv_cache = True

    def __init__(
        self, state: Tensor, page_tables: Tensor, rope: Rope, kv_cache: KVCache, states: StateCache | None
    ) -> None:
        super().__init__()
        self.kv_cache = kv_cache
        self._positions = state[PREFIX_LENGTH] + state[SUFFIX_LENGTH]
        self.rotate = rope.at(self._positions)
        host_state = state.cpu().numpy()
        host_tables = page_tables.cpu().numpy()
        self.recurrence = DecodeRecurrence(host_state, states) if states else None
        prefix_lengths = host_state[PREFIX_LENGTH]
        suffix_lengths = host_state[SUFFIX_LENGTH] + 1  # with the new token
        suffix_starts = pages_for(prefix_lengths) * PAGE_TOKENS
        tile_sizes = host_state[TILE_SIZE]
        sequences = np.arange(len(suffix_lengths))
        one_query_each = np.ones_like(suffix_lengths)

        def key_slots(owners: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
            """Returns the slots of one stretch of each owner's page table."""
            offsets = runs(starts, lengths)
            return slots(host_tables[owners.repeat(lengths), offsets // PAGE_TOKENS], offsets)

        suffix_keys = key_slots(sequences, suffix_starts, suffix_lengths)
        self.new_slots = to_device(suffix_keys[suffix_lengths.cumsum() - 1], state.device)
        suffix_spans = Spans(sequences, suffix_keys, one_query_each, suffix_lengths)
        prefix_spans = None
        tile_starts = np.flatnonzero(tile_sizes * prefix_lengths)
        if len(tile_starts):
            prefix_spans = Spans(
                queries=runs(tile_starts, tile_sizes[tile_starts]),
                keys=key_slots(tile_starts, np.zeros_like(tile_starts), prefix_lengths[tile_starts]),
                query_lengths=tile_sizes[tile_starts],
                key_lengths=prefix_lengths[tile_starts],
            )
        kernel = tiled_kernel_for(kv_cache.plan)
        self.full = SpanAttention(suffix_spans, prefix_spans, kernel, rope)

        window = kv_cache.plan.model.sliding_window
        if window:
            # The window reaches the end of the prefix and the end of the suffix: two stretches for each sequence.
            lengths = np.c_[np.clip(window - suffix_lengths, 0, prefix_lengths), np.minimum(window, suffix_lengths)]
            starts = np.c_[prefix_lengths, suffix_starts + suffix_lengths] - lengths
            window_keys = key_slots(sequences.repeat(2), starts.ravel(), lengths.ravel())
            window_spans = Spans(sequences, window_keys, one_query_each, lengths.sum(1))
            self.windowed = SpanAttention(window_spans, None, kernel, rope)

    @property
    def positions(self) -> Tensor:
        return self._positions

    def recur(self, inputs: RecurrentInputs) -> Tensor:
        assert self.recurrence
        return self.recurrence.outputs(inputs)

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        planes = self.kv_cache.of_layer(layer.index)
        keys = planes[0]
        values = planes[-1]
        values[self.new_slots] = value  # first, as MLA's cache has one plane for both
        keys[self.new_slots] = self.rotate(key)
        attention = self.windowed if layer.window else self.full
        return attention.forward(self.rotate(query), keys, values, layer.sinks)[0]
