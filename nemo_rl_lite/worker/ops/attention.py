"""One attention for packed samples, shared prompts and context parallelism.

Each query attends to its own segment and, apart from that, to its group's prompt; the two results merge by their
log-sum-exps. So a prompt's keys are never copied for each completion. A rank keeps only its own keys for the
backward pass, and gathers the others' again there.
"""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_rl_lite.planning.packing import Microbatch, Spans
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.ops.attention_context import AttentionContext, AttentionLayer, RecurrentInputs
from nemo_rl_lite.worker.ops.attention_kernels import CpuFlashKernel, FlashKernel, Kernel, TiledKernel
from nemo_rl_lite.worker.ops.collectives import all_gather, reduce_scatter
from nemo_rl_lite.worker.ops.device import to_device, uses_triton
from nemo_rl_lite.worker.ops.recurrence import CpRecurrence, Recurrence
from nemo_rl_lite.worker.ops.rope import Rope

type MakeKernel = Callable[..., Kernel]


class SpanAttention:
    """Causal attention within spans, merged with the completions' attention to their shared prompts."""

    def __init__(
        self, spans: Spans, prefix_spans: Spans | None, kernel: MakeKernel, rope: Rope, window: int | None = None
    ) -> None:
        device = rope.frequencies.device
        self.causal = kernel(spans, causal=True, scale=rope.softmax_scale, device=device, window=window)
        self.prefix = None
        if prefix_spans:
            self.prefix = kernel(prefix_spans, causal=False, scale=rope.softmax_scale, device=device)
            self.prefix_queries = to_device(prefix_spans.queries, device)
        self.fused_merge = rope.fused and uses_triton(rope.frequencies)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the output, as [tokens, heads, head size], and its log-sum-exp, as [tokens, heads]."""
        out, lse = self.causal.forward(q, k, v)
        if self.prefix:
            prefix_out, prefix_lse = self.prefix.forward(q[self.prefix_queries], k, v)
            self._merge(out, lse, prefix_out, prefix_lse)
        if sinks is not None:  # after the merge, so that a sink enters the softmax once
            out = (out * (lse - sinks).sigmoid()[..., None]).to(out.dtype)
            lse = lse.logaddexp(sinks.float())
        return out, lse

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        """Returns the gradients of `q`, `k` and `v`, the last two in float32."""
        dk = torch.zeros_like(k, dtype=torch.float32)
        dv = torch.zeros_like(v, dtype=torch.float32)
        dq = self.causal.backward(dout, q, k, v, out, lse, dk, dv)
        if self.prefix:
            queries = self.prefix_queries
            prefix_dq = self.prefix.backward(dout[queries], q[queries], k, v, out[queries], lse[queries], dk, dv)
            if self.fused_merge:
                from nemo_rl_lite.worker.ops import layer_kernels

                layer_kernels.index_add(dq, prefix_dq, queries)
            else:
                dq[queries] += prefix_dq
        return dq, dk, dv

    def _merge(self, out: Tensor, lse: Tensor, prefix_out: Tensor, prefix_lse: Tensor) -> None:
        """Merges the attention to the prompts into the completions' tokens of `out` and `lse`, in place."""
        queries = self.prefix_queries
        if self.fused_merge:
            from nemo_rl_lite.worker.ops import layer_kernels

            return layer_kernels.merge_attention(out, lse, prefix_out, prefix_lse, queries)
        merged_lse = lse[queries].logaddexp(prefix_lse)
        prefix_share = (prefix_lse - merged_lse).exp()[..., None]
        out[queries] = out[queries].float().lerp_(prefix_out.float(), prefix_share).to(out.dtype)
        lse[queries] = merged_lse


class PackedAttentionContext(AttentionContext):
    """Attention and recurrence over one microbatch. `cp_group` is None if the microbatch was not split."""

    def __init__(self, batch: Microbatch, rope: Rope, plan: Plan, cp_group: ProcessGroup | None) -> None:
        device = rope.frequencies.device
        super().__init__(to_device(batch.counts, device) if plan.model.experts else None)
        self._positions = to_device(batch.positions, device)
        self.rotate = rope.at(self._positions)
        self.scale = rope.softmax_scale
        self.cp_group = cp_group if cp_group and cp_group.size() > 1 else None
        kernel = kernel_for(plan)
        self.full = SpanAttention(batch.own, batch.prefix_spans, kernel, rope)
        self.windowed = batch.windowed and SpanAttention(batch.windowed, None, kernel, rope, plan.model.sliding_window)
        # Transformer Engine's attention is the fastest, but gives no log-sum-exp to merge by.
        has_cudnn = plan.transformer_engine and plan.kernels.cudnn_attention
        self.uses_cudnn = has_cudnn and batch.prefix_spans is None and self.cp_group is None
        self._plan = plan
        self._scans = batch.scans

    @property
    def positions(self) -> Tensor:
        return self._positions

    @cached_property
    def _recurrence(self) -> Recurrence | CpRecurrence:
        plan = self._plan
        assert plan.model.recurrent
        shape = plan.model.recurrent.shard(plan.layout.tp)
        if self.cp_group:
            return CpRecurrence(self._scans, shape, plan, self.cp_group)
        return Recurrence(self._scans, shape, plan)

    def recur(self, inputs: RecurrentInputs) -> Tensor:
        return self._recurrence.outputs(inputs)

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query = self.rotate(query)
        key = self.rotate(key)
        value = value.contiguous()  # a view would keep the whole QKV projection alive for the backward pass
        if not layer.is_mla:
            self.store_kv(layer, key, value)
        is_plain = not layer.window and not layer.is_mla and layer.sinks is None
        if self.uses_cudnn and is_plain and isinstance(self.full.causal, FlashKernel):
            lengths = self.full.causal.flash
            return _cudnn_attention(query.shape[1], key.shape[1], key.shape[2], self.scale)(
                query,
                key,
                value,
                cu_seqlens_q=lengths.cu_seqlens_q,
                cu_seqlens_kv=lengths.cu_seqlens_q,
                max_seqlen_q=lengths.max_seqlen_q,
                max_seqlen_kv=lengths.max_seqlen_q,
            )
        attention = self.windowed if layer.window else self.full
        return _Attend.apply(query, key, value, layer.sinks, attention, self.cp_group)


class _Attend(torch.autograd.Function):
    """`SpanAttention` over all CP ranks' keys and values, which are gathered once in each direction."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        attention: SpanAttention,
        cp_group: ProcessGroup | None,
    ) -> Tensor:
        all_k, all_v = _gather_kv(k, v, cp_group)
        out, lse = attention.forward(q, all_k, all_v, sinks)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.attention = attention
        ctx.cp_group = cp_group
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        all_k, all_v = _gather_kv(k, v, ctx.cp_group)
        dq, dk, dv = ctx.attention.backward(dout.contiguous(), q, all_k, all_v, out, lse)
        del all_k, all_v  # before the reduce-scatter takes memory of the same size
        if ctx.cp_group:
            dk, dv = reduce_scatter(torch.stack([dk, dv], 1), ctx.cp_group).unbind(1)
        dsinks = None
        if sinks is not None:
            sink_probability = (sinks - lse).exp()
            dsinks = -(sink_probability * (dout.float() * out).sum(2)).sum(0).to(sinks.dtype)
        return dq, dk.to(k.dtype), dv.to(v.dtype), dsinks, None, None


def kernel_for(plan: Plan) -> MakeKernel:
    return FlashKernel if plan.uses_gpu_flash_attention else tiled_kernel_for(plan)


def tiled_kernel_for(plan: Plan) -> MakeKernel:
    if plan.model.attention_soft_cap:  # which neither of PyTorch's FlashAttention kernels has
        return partial(TiledKernel, soft_cap=plan.model.attention_soft_cap)
    return CpuFlashKernel if plan.device == "cpu" and plan.kernels.flash_attention else TiledKernel


def _gather_kv(k: Tensor, v: Tensor, cp_group: ProcessGroup | None) -> tuple[Tensor, Tensor]:
    if cp_group:
        k, v = all_gather(torch.stack([k, v], 1), cp_group).unbind(1)
    return k, v


@cache
def _cudnn_attention(heads: int, kv_heads: int, head_size: int, scale: float) -> torch.nn.Module:
    from transformer_engine.pytorch import DotProductAttention

    return DotProductAttention(
        heads,
        head_size,
        num_gqa_groups=kv_heads,
        softmax_scale=scale,
        qkv_format="thd",
        attn_mask_type="padding_causal",
    )
