"""DeepSeek-V3's multi-head latent attention. Megatron's cannot take a position for each token, and caches whole keys.

A head's "nope" part has no position, and its "rope" part, at the end, is rotated.
"""

from functools import reduce
from operator import add
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron.compat import ContextCarrier
from nemo_rl_lite.worker.megatron.layers import CoreAttention, LayerClasses, mark_replicated
from nemo_rl_lite.worker.ops.attention_context import AttentionContext

NORM_EPSILON = 1e-6


class LatentAttention(torch.nn.Module):
    """One MLA layer. Its projections and norms have Hugging Face's names."""

    def __init__(self, plan: Plan, config: TransformerConfig, layer_number: int, **_: object) -> None:
        super().__init__()
        model = plan.model
        mla = model.latent
        assert mla
        self.mla = mla
        self.head_size = model.head_size
        self.nope_size = model.head_size - mla.rope_size
        self.sequence_parallel = plan.layout.sp
        classes = LayerClasses.of(plan)
        common = {"config": config, "init_method": config.init_method, "bias": False, "is_expert": False}

        def down_projection(outputs: int) -> torch.nn.Module:
            layer = torch.nn.Linear(model.hidden_size, outputs, bias=False, dtype=config.params_dtype)
            mark_replicated(layer, config)
            return layer

        def up_projection(inputs: int, outputs_per_head: int) -> Any:
            outputs = model.heads * outputs_per_head
            return classes.column_linear(inputs, outputs, gather_output=False, skip_bias_add=False, **common)

        if mla.query_rank:
            self.q_a_proj = down_projection(mla.query_rank)
            self.q_a_layernorm = classes.norm(config=config, hidden_size=mla.query_rank, eps=NORM_EPSILON)
            self.q_b_proj = up_projection(mla.query_rank, model.head_size)
        else:
            self.q_proj = up_projection(model.hidden_size, model.head_size)
        self.kv_a_proj_with_mqa = down_projection(mla.rank + mla.rope_size)
        self.kv_a_layernorm = classes.norm(config=config, hidden_size=mla.rank, eps=NORM_EPSILON)
        self.kv_b_proj = up_projection(mla.rank, self.nope_size + mla.value_size)
        self.o_proj = classes.row_linear(
            model.heads * mla.value_size, model.hidden_size, input_is_parallel=True, skip_bias_add=True, **common
        )
        self.core_attention = CoreAttention(plan, config, layer_number)

    def forward(self, hidden: Tensor, packed_seq_params: ContextCarrier, **_: object) -> Any:
        """Returns the output and no bias, as Megatron's layers do. `hidden` is [tokens, 1, hidden size]."""
        context = packed_seq_params.context
        if self.mla.query_rank:
            query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden)))[0]
        else:
            query = self.q_proj(hidden)[0]
        query = query[:, 0].unflatten(1, (-1, self.head_size))
        compressed_kv, key_rope = self.kv_a_proj_with_mqa(hidden).split([self.mla.rank, self.mla.rope_size], 2)
        compressed_kv = self.kv_a_layernorm(compressed_kv.contiguous())
        latent = torch.cat([compressed_kv, key_rope], 2)
        if self.sequence_parallel:
            latent = tensor_parallel.gather_from_sequence_parallel_region(latent)
        if context.reads_kv_cache:
            out = self._attend_absorbed(context, query, latent)
        else:
            out = self._attend_expanded(context, query, compressed_kv, latent)
        return self.o_proj(out.flatten(1)[:, None].contiguous())

    def _attend_expanded(
        self, context: AttentionContext, query: Tensor, compressed_kv: Tensor, latent: Tensor
    ) -> Tensor:
        """Attends with a key and a value for each head, as in training and prefill."""
        tokens, heads, _ = query.shape
        value_size = self.mla.value_size
        if not self.training:
            context.store_kv(self.core_attention, context.rotate(latent))
        key, value = self.kv_b_proj(compressed_kv)[0].view(tokens, heads, -1).split([self.nope_size, value_size], 2)
        key = torch.cat([key, latent[..., self.mla.rank :].expand(-1, heads, -1)], 2)
        padded_size = max(self.head_size, value_size)  # the kernels take one size

        def pad(x: Tensor) -> Tensor:
            """Zeros go in front, since RoPE turns the end."""
            return F.pad(x, (padded_size - x.shape[2], 0)) if x.shape[2] < padded_size else x

        out = context.attend(self.core_attention, pad(query), pad(key), pad(value))
        return out.view(tokens, heads, padded_size)[..., -value_size:]

    def _attend_absorbed(self, context: AttentionContext, query: Tensor, latent: Tensor) -> Tensor:
        """Attends to the cached latent vectors themselves, with `kv_b_proj` absorbed into the query and the output."""
        weights = [self.kv_b_proj.weight]
        if hasattr(self.kv_b_proj, "adapter"):  # apart, since bfloat16 would round a small change away
            weights.append(self.kv_b_proj.adapter.weight_change())
        weights = [weight.unflatten(0, (query.shape[1], -1)) for weight in weights]
        key_weights = [weight[:, : self.nope_size] for weight in weights]
        value_weights = [weight[:, self.nope_size :] for weight in weights]
        query_nope, query_rope = query.tensor_split([self.nope_size], 2)
        absorbed = reduce(add, (torch.einsum("thd,hdr->thr", query_nope, weight) for weight in key_weights))
        out = context.attend(self.core_attention, torch.cat([absorbed, query_rope], 2), latent, latent)
        out = out[..., : self.mla.rank]
        return reduce(add, (torch.einsum("thr,hdr->thd", out, weight) for weight in value_weights))
