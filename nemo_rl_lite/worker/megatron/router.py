"""Chooses each token's experts, in float32 as Hugging Face does."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron.layers import AttentionContext, mark_replicated
from nemo_rl_lite.worker.megatron.routing import own_share


class Router(torch.nn.Module):
    def __init__(self, plan: Plan, config: TransformerConfig, **_: object) -> None:
        super().__init__()
        assert plan.model.experts
        self.experts = experts = plan.model.experts
        self.weight = torch.nn.Parameter(torch.empty(experts.count, config.hidden_size, dtype=config.params_dtype))
        self.bias = torch.nn.Parameter(self.weight.new_empty(experts.count)) if config.add_bias_linear else None
        mark_replicated(self, config)
        self.requires_grad_(not plan.settings.policy.megatron_cfg.freeze_moe_router)
        self.e_score_correction_bias = None
        if experts.groups:
            self.e_score_correction_bias = torch.nn.Parameter(torch.empty(experts.count), requires_grad=False)
        self.always_sends_a_token = config.moe_permute_fusion
        """Transformer Engine's permutation refuses to send nothing, as a rank that holds only padding would."""

    def set_layer_number(self, number: int) -> None:
        self.ordinal = self.experts.layers.index((number - 1) // 2)

    def forward(
        self, hidden: Tensor, *_: object, packed_seq_params: AttentionContext, **__: object
    ) -> tuple[Tensor, Tensor]:
        """Each token's weight for every expert, and whether it is sent there."""
        context = packed_seq_params
        replayed = None if context.replayed is None else context.replayed[:, self.ordinal].long()
        scores, chosen, weights = self.choose(hidden[:, 0], replayed)
        context.routes[self.ordinal] = chosen
        if context.balance:
            weights = _WithLoss.apply(weights, context.balance(self.ordinal, scores, chosen))
        sent = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, chosen, True)
        if context.counts is not None:
            is_sent = own_share(context.counts) > 0
            if self.always_sends_a_token:
                is_sent[:1].fill_(True)
            sent &= is_sent[:, None]
        return torch.zeros_like(scores).scatter(1, chosen, weights), sent

    def choose(self, tokens: Tensor, chosen: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """All experts' scores, the chosen experts unless they are given, and their weights."""
        experts = self.experts
        logits = F.linear(tokens.float(), self.weight.float(), None if self.bias is None else self.bias.float())
        scores = logits.sigmoid() if experts.groups else logits.softmax(1)
        if chosen is None:
            ranked = self._within_best_groups(scores.detach(), *experts.groups) if experts.groups else logits.detach()
            chosen = ranked.topk(experts.top_k).indices
        weights = scores.gather(1, chosen)
        if experts.normalized:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return scores, chosen, weights * experts.scale

    def choose_fused(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The chosen experts and their weights, in two kernels and with no gradient."""
        from nemo_rl_lite.worker.ops import expert_kernels

        if tokens.is_cuda and tokens.dtype != torch.float32:
            logits = torch.mm(tokens, self.weight.T, out_dtype=torch.float32)
        else:
            logits = tokens.float() @ self.weight.float().T
        return expert_kernels.choose(logits, self.bias, self.e_score_correction_bias, self.experts)

    def _within_best_groups(self, scores: Tensor, groups: int, kept: int) -> Tensor:
        assert self.e_score_correction_bias is not None
        grouped = (scores + self.e_score_correction_bias).unflatten(1, (groups, -1))
        best = grouped.topk(2).values.sum(2).topk(kept).indices
        is_kept = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, True)
        return grouped.masked_fill(~is_kept[..., None], -torch.inf).flatten(1)


class _WithLoss(torch.autograd.Function):
    """Passes a tensor on, and adds a loss to the backward pass that goes through it, on any pipeline stage."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, loss: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones(())
