"""DeepSeek-V3's attention. Megatron's own cannot take a position for each token, and would cache whole keys."""

from functools import reduce
from operator import add
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron.layers import AttentionContext, CoreAttention, LayerClasses, mark_replicated

NORM_EPSILON = 1e-6


class LatentAttention(torch.nn.Module):
    """Its parts have Hugging Face's names."""

    def __init__(self, plan: Plan, config: TransformerConfig, layer_number: int, **_: object) -> None:
        super().__init__()
        model, parts, latent = plan.model, LayerClasses.of(plan), plan.model.latent
        assert latent
        self.latent, self.head_size, self.sp = latent, model.head_size, plan.layout.sp
        self.plain_size = model.head_size - latent.rope_size
        common = {"config": config, "init_method": config.init_method, "bias": False, "is_expert": False}

        def down(size: int) -> torch.nn.Module:
            layer = torch.nn.Linear(model.hidden_size, size, bias=False, dtype=config.params_dtype)
            mark_replicated(layer, config)
            return layer

        def up(rank: int, size: int) -> Any:
            return parts.column(rank, model.heads * size, gather_output=False, skip_bias_add=False, **common)

        if latent.query_rank:
            self.q_a_proj = down(latent.query_rank)
            self.q_a_layernorm = parts.norm(config=config, hidden_size=latent.query_rank, eps=NORM_EPSILON)
            self.q_b_proj = up(latent.query_rank, model.head_size)
        else:
            self.q_proj = up(model.hidden_size, model.head_size)
        self.kv_a_proj_with_mqa = down(latent.rank + latent.rope_size)
        self.kv_a_layernorm = parts.norm(config=config, hidden_size=latent.rank, eps=NORM_EPSILON)
        self.kv_b_proj = up(latent.rank, self.plain_size + latent.value_size)
        sides = model.heads * latent.value_size, model.hidden_size
        self.o_proj = parts.row(*sides, input_is_parallel=True, skip_bias_add=True, **common)
        self.slot = CoreAttention(plan, config, layer_number)

    def forward(self, hidden: Tensor, packed_seq_params: AttentionContext, **_: object) -> Any:
        """`hidden` is [tokens, 1, size]."""
        latent, context = self.latent, packed_seq_params
        query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden))) if latent.query_rank else self.q_proj(hidden)
        query = query[0][:, 0].unflatten(1, (-1, self.head_size))
        short, positional = self.kv_a_proj_with_mqa(hidden).split([latent.rank, latent.rope_size], 2)
        short = self.kv_a_layernorm(short.contiguous())
        cached = torch.cat([short, positional], 2)
        if self.sp:
            cached = tensor_parallel.gather_from_sequence_parallel_region(cached)
        out = (
            self._absorbed(context, query, cached) if context.decodes else self._expanded(context, query, short, cached)
        )
        return self.o_proj(out.flatten(1)[:, None].contiguous())

    def _expanded(self, context: AttentionContext, query: Tensor, short: Tensor, cached: Tensor) -> Tensor:
        (tokens, heads, size), latent = query.shape, self.latent
        if not self.training:
            context.observe(self.slot, context.rotate(cached))
        key, value = self.kv_b_proj(short)[0].view(tokens, heads, -1).split([self.plain_size, latent.value_size], 2)
        key = torch.cat([key, cached[..., latent.rank :].expand(-1, heads, -1)], 2)
        # The kernels take one size. Zeros go in front, since RoPE turns the end.
        wide = max(size, latent.value_size)
        padded = (F.pad(x, (wide - x.shape[2], 0)) if x.shape[2] < wide else x for x in (query, key, value))
        return context.attend(self.slot, *padded).view(tokens, heads, wide)[..., -latent.value_size :]

    def _absorbed(self, context: AttentionContext, query: Tensor, cached: Tensor) -> Tensor:
        """All heads attend to the cached vectors themselves, with the expansion moved to the query and the output."""
        weights = [self.kv_b_proj.weight]
        if hasattr(self.kv_b_proj, "adapter"):  # apart, since bfloat16 would round a small change away
            weights.append(self.kv_b_proj.adapter.weight_change())
        expansions = [weight.unflatten(0, (query.shape[1], -1)) for weight in weights]
        plain, positional = query.tensor_split([self.plain_size], 2)
        absorbed = reduce(add, (torch.einsum("thd,hdr->thr", plain, one[:, : self.plain_size]) for one in expansions))
        out = context.attend(self.slot, torch.cat([absorbed, positional], 2), cached, cached)[..., : self.latent.rank]
        return reduce(add, (torch.einsum("thr,hdr->thd", out, one[:, self.plain_size :]) for one in expansions))
