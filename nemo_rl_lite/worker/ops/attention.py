"""One attention for packed rows, shared prompts and context parallelism.

Each query attends to its own segment and, apart from that, to its group's prompt; the two results merge by their
log-sum-exps. So a prompt's keys are never copied for each completion. A rank keeps only its own keys for the
backward pass, and gathers the others' again there.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_rl_lite.planning.packing import Microbatch, Spans
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron.distributed import all_gather, reduce_scatter, uses_triton
from nemo_rl_lite.worker.megatron.layers import AttentionContext, CoreAttention
from nemo_rl_lite.worker.ops.attention_kernels import Flash, Kernel, Tiled, to_device
from nemo_rl_lite.worker.ops.rope import Rope


class SpanAttention:
    def __init__(
        self, own: Spans, prefix_spans: Spans | None, kernel: type[Kernel], rope: Rope, window: int | None = None
    ) -> None:
        device = rope.frequencies.device
        self.own = kernel(own, True, rope.softmax_scale, device, window)
        self.prefix_spans = prefix_spans and kernel(prefix_spans, False, rope.softmax_scale, device)
        self.prefix_queries = to_device(prefix_spans.queries if prefix_spans else own.queries[:0], device)
        self.fused_merge = rope.fused and uses_triton(rope.frequencies)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        out, lse = self.own.forward(q, k, v)
        if self.prefix_spans:
            self._merge(out, lse, *self.prefix_spans.forward(q[self.prefix_queries], k, v))
        if sinks is not None:  # after the merge, so that it enters the softmax once
            out, lse = (out * (lse - sinks).sigmoid()[..., None]).to(out.dtype), lse.logaddexp(sinks.float())
        return out, lse

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        dk, dv = torch.zeros_like(k, dtype=torch.float32), torch.zeros_like(v, dtype=torch.float32)
        dq = self.own.backward(dout, q, k, v, out, lse, dk, dv)
        if self.prefix_spans:
            prefix_queries = self.prefix_queries
            prompt_dq = self.prefix_spans.backward(
                dout[prefix_queries], q[prefix_queries], k, v, out[prefix_queries], lse[prefix_queries], dk, dv
            )
            if self.fused_merge:
                from nemo_rl_lite.worker.ops import layer_kernels

                layer_kernels.add_rows(dq, prompt_dq, prefix_queries)
            else:
                dq[prefix_queries] += prompt_dq
        return dq, dk, dv

    def _merge(self, out: Tensor, lse: Tensor, prompt_out: Tensor, prompt_lse: Tensor) -> None:
        """In place, into the completions' rows of `out` and `lse`."""
        prefix_queries = self.prefix_queries
        if self.fused_merge:
            from nemo_rl_lite.worker.ops import layer_kernels

            return layer_kernels.merge_attention(out, lse, prompt_out, prompt_lse, prefix_queries)
        merged = lse[prefix_queries].logaddexp(prompt_lse)
        share = (prompt_lse - merged).exp()[..., None]
        out[prefix_queries] = out[prefix_queries].float().lerp_(prompt_out.float(), share).to(out.dtype)
        lse[prefix_queries] = merged


class PackedAttentionContext(AttentionContext):
    """Attention over one microbatch. `cp_group` is None if it was not split."""

    def __init__(self, batch: Microbatch, rope: Rope, plan: Plan, cp_group: ProcessGroup | None) -> None:
        device = rope.frequencies.device
        super().__init__(to_device(batch.counts, device) if plan.model.experts else None)
        self.rotate, self.scale = rope.at(to_device(batch.positions, device)), rope.softmax_scale
        self.gather_group = cp_group if cp_group and cp_group.size() > 1 else None
        flash = device.type == "cuda" and plan.precision == "bfloat16" and plan.kernels.flash_attention
        kernel = Flash if flash else Tiled
        self.spans = SpanAttention(batch.own, batch.prefix_spans, kernel, rope)
        self.windowed = batch.windowed and SpanAttention(batch.windowed, None, kernel, rope, plan.model.sliding_window)
        # Transformer Engine's attention is the fastest, but gives no log-sum-exp to merge by.
        cudnn = plan.transformer_engine and plan.kernels.cudnn_attention
        self.fused = cudnn and batch.prefix_spans is None and self.gather_group is None

    def attend(self, slot: CoreAttention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # A view of the values would keep the whole QKV projection alive for the backward pass.
        query, key, value = self.rotate(query), self.rotate(key), value.contiguous()
        if not slot.is_latent:
            self.observe(slot, key, value)
        if (
            self.fused
            and isinstance(self.spans.own, Flash)
            and not (slot.window or slot.is_latent)
            and slot.sinks is None
        ):
            ends, _, longest, *_ = self.spans.own.shape
            kernel = _fused_attention(query.shape[1], key.shape[1], key.shape[2], self.scale)
            lengths = {"cu_seqlens_q": ends, "cu_seqlens_kv": ends, "max_seqlen_q": longest, "max_seqlen_kv": longest}
            return kernel(query, key, value, **lengths)
        spans = self.windowed if slot.window else self.spans
        return _Attend.apply(query, key, value, slot.sinks, spans, self.gather_group)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        spans: SpanAttention,
        group: ProcessGroup | None,
    ) -> Tensor:
        out, lse = spans.forward(q, *_gathered(k, v, group), sinks)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.spans, ctx.group = spans, group
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        dq, dk, dv = ctx.spans.backward(dout.contiguous(), q, *_gathered(k, v, ctx.group), out, lse)
        if ctx.group:
            dk, dv = reduce_scatter(torch.stack([dk, dv], 1), ctx.group).unbind(1)
        dsinks = None if sinks is None else -((sinks - lse).exp() * (dout.float() * out).sum(2)).sum(0).to(sinks.dtype)
        return dq, dk.to(k.dtype), dv.to(v.dtype), dsinks, None, None


def _gathered(k: Tensor, v: Tensor, group: ProcessGroup | None) -> tuple[Tensor, Tensor]:
    if group:
        k, v = all_gather(torch.stack([k, v], 1), group).unbind(1)
    return k, v


@cache
def _fused_attention(heads: int, kv_heads: int, size: int, scale: float) -> torch.nn.Module:
    from transformer_engine.pytorch import DotProductAttention

    return DotProductAttention(
        heads,
        size,
        num_gqa_groups=kv_heads,
        softmax_scale=scale,
        qkv_format="thd",
        attn_mask_type="padding_causal",
    )
