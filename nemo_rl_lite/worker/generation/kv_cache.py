"""The paged KV cache, and the attention that fills and reads it."""

import numpy as np
import torch
from torch import Tensor

from nemo_rl_lite.planning.layout import PAGE_TOKENS, pages_for
from nemo_rl_lite.planning.packing import Microbatch, Spans, runs
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.generation.decode_state import MEMBERS, OWN, SHARED, QueryTile
from nemo_rl_lite.worker.generation.scheduler import slots
from nemo_rl_lite.worker.megatron.layers import stage_layers
from nemo_rl_lite.worker.ops.attention import PackedAttentionContext, SpanAttention
from nemo_rl_lite.worker.ops.attention_context import AttentionContext, AttentionLayer
from nemo_rl_lite.worker.ops.attention_kernels import TiledKernel
from nemo_rl_lite.worker.ops.device import to_device
from nemo_rl_lite.worker.ops.rope import Rope


class KVCache:
    """Holds memory only between `allocate` and `free`, unless the plan has room to keep it."""

    def __init__(self, plan: Plan) -> None:
        planes, *of_token = plan.model.cache_shape(plan.layout.tp)
        self.plan, self.shape = plan, (len(stage_layers(plan)), planes, plan.kv_cache_tokens, *of_token)
        self.anchor = self.data = torch.zeros(16, dtype=getattr(torch, plan.precision), device=plan.device)
        self.where = torch.zeros(1, dtype=torch.int64, device=plan.device)

    def allocate(self) -> None:
        if self.data is self.anchor:
            self.data = self.anchor.new_empty(self.shape)
        self.where.fill_((self.data.data_ptr() - self.anchor.data_ptr()) // self.anchor.element_size())

    def free(self) -> None:
        if not self.plan.keeps_cache:
            self.data = self.anchor
            torch.cuda.empty_cache()  # or else training's tensors would break up the block that the cache needs back


class Prefill(PackedAttentionContext):
    """Packed prompts, whose tokens at `places` go to `targets` in the cache. CP ranks each have their own."""

    def __init__(self, batch: Microbatch, rope: Rope, cache: KVCache, places: np.ndarray, targets: np.ndarray) -> None:
        super().__init__(batch, rope, cache.plan, cp_group=None)
        self.cache = cache
        self.places, self.targets = to_device(places, cache.data.device), to_device(targets, cache.data.device)

    def store_kv(self, layer: AttentionLayer, *planes: Tensor) -> None:
        self.cache.data[layer.index][:, self.targets] = torch.stack(planes)[:, self.places]


class TritonDecode(AttentionContext):
    """Reads the step from device tensors alone, so it can be captured in a graph."""

    is_decode = takes_fused_qkv = True

    def __init__(self, state: Tensor, tables: Tensor, rope: Rope, cache: KVCache) -> None:
        from nemo_rl_lite.worker.generation import paged_attention_kernels

        super().__init__()
        self.kernels, self.rope, self.model, self.tile = (
            paged_attention_kernels,
            rope,
            cache.plan.model,
            QueryTile.of(cache.plan),
        )
        self.step = paged_attention_kernels.Step(cache.anchor, cache.where, cache.shape[2], state, tables)

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rope = self.rope
        if latent := self.model.latent:
            query = self.kernels.append_latent(
                self.step, layer.index, query, key, rope.frequencies, latent, rope.attention_factor
            )
            return self._attend(layer, query, latent.rank)
        qkv = query.unflatten(1, (key.shape[1], -1)), key, value
        return self._attend(layer, self.kernels.append(self.step, layer.index, qkv, rope.frequencies))

    def attend_fused_qkv(self, layer: AttentionLayer, qkv: Tensor, norms: tuple[Tensor, Tensor] | None) -> Tensor:
        parts = qkv[:, :, :-2], qkv[:, :, -2], qkv[:, :, -1]
        query = self.kernels.append(
            self.step, layer.index, parts, self.rope.frequencies, norms, self.model.norm_epsilon
        )
        return self._attend(layer, query)

    def _attend(self, layer: AttentionLayer, query: Tensor, value_size: int | None = None) -> Tensor:
        scale = self.rope.softmax_scale
        return self.kernels.attend(
            self.step, layer.index, query, self.tile, scale, layer.window, layer.sinks, value_size
        )


class TorchDecode(AttentionContext):
    """The trainer's plain attention, with the cache's slots for keys."""

    is_decode = True

    def __init__(self, state: Tensor, tables: Tensor, rope: Rope, cache: KVCache) -> None:
        super().__init__()
        on_host, table = state.cpu().numpy(), tables.cpu().numpy()
        shared, own, members = on_host[SHARED], on_host[OWN], on_host[MEMBERS]
        rows, ones = np.arange(len(own)), np.ones_like(own)

        def keys(of_rows: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
            at = runs(starts, lengths)
            return slots(table[of_rows.repeat(lengths), at // PAGE_TOKENS], at)

        own_starts = pages_for(shared) * PAGE_TOKENS
        own_spans, prefix_spans = Spans(rows, keys(rows, own_starts, own + 1), ones, own + 1), None
        if len(leads := np.flatnonzero(members * shared)):
            lengths = members[leads], shared[leads]
            prefix_spans = Spans(runs(leads, members[leads]), keys(leads, 0 * leads, shared[leads]), *lengths)
        self.spans, self.rotate = (
            SpanAttention(own_spans, prefix_spans, TiledKernel, rope),
            rope.at(state[SHARED] + state[OWN]),
        )
        if window := cache.plan.model.sliding_window:
            taken = np.c_[np.clip(window - own - 1, 0, shared), np.minimum(window, own + 1)]
            reached = keys(rows.repeat(2), (np.c_[shared, own_starts + own + 1] - taken).ravel(), taken.ravel())
            self.windowed = SpanAttention(Spans(rows, reached, ones, taken.sum(1)), None, TiledKernel, rope)
        self.cache, self.newest = cache, to_device(own_spans.keys[(own + 1).cumsum() - 1], state.device)

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.cache.data[layer.index, 0], self.cache.data[layer.index, -1]
        values[self.newest] = value  # first, as a latent cache has one plane for both
        keys[self.newest] = self.rotate(key)
        return (self.windowed if layer.window else self.spans).forward(self.rotate(query), keys, values, layer.sinks)[0]
