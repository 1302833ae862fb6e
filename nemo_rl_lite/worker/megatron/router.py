"""Chooses each token's experts, in float32 as Hugging Face does."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron.compat import ContextCarrier
from nemo_rl_lite.worker.megatron.layers import hf_layer_index, mark_replicated
from nemo_rl_lite.worker.megatron.routing import sequence_parallel_shard


class Router(torch.nn.Module):
    """A top-k router: by softmax, or by DeepSeek's sigmoid within the best groups of experts. It drops no token."""

    def __init__(self, plan: Plan, config: TransformerConfig, **_: object) -> None:
        super().__init__()
        experts = plan.model.experts
        assert experts
        self.plan = plan
        self.experts = experts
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
        self.moe_index = self.experts.layers.index(hf_layer_index(self.plan, number))
        """This layer's place among the MoE layers."""

    def forward(
        self, hidden: Tensor, *_: object, packed_seq_params: ContextCarrier, **__: object
    ) -> tuple[Tensor, Tensor]:
        """Returns each token's weight for every expert, and whether it is sent there, both as [tokens, experts]."""
        context = packed_seq_params.context
        replayed = None
        if context.replayed_routes is not None:
            replayed = context.replayed_routes[:, self.moe_index].long()
        scores, chosen, weights = self.select_experts(hidden[:, 0], replayed)
        context.routes[self.moe_index] = chosen
        if context.aux_loss:
            weights = _AttachLoss.apply(weights, context.aux_loss(self.moe_index, scores, chosen))
        routing_map = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, chosen, True)
        if context.token_counts is not None:
            is_sent = sequence_parallel_shard(context.token_counts) > 0
            if self.always_sends_a_token:
                is_sent[:1].fill_(True)
            routing_map &= is_sent[:, None]
        return torch.zeros_like(scores).scatter(1, chosen, weights), routing_map

    def select_experts(self, tokens: Tensor, chosen: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Returns all experts' scores, the chosen experts unless they are given, and their weights."""
        experts = self.experts
        logits = F.linear(tokens.float(), self.weight.float(), None if self.bias is None else self.bias.float())
        scores = logits.sigmoid() if experts.groups else logits.softmax(1)
        if chosen is None:
            ranked = self._within_best_groups(scores.detach()) if experts.groups else logits.detach()
            chosen = ranked.topk(experts.top_k).indices
        weights = scores.gather(1, chosen)
        if experts.normalized:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return scores, chosen, weights * experts.scale

    def select_experts_fused(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the chosen experts and their weights, in two kernels and with no gradient."""
        from nemo_rl_lite.worker.ops import expert_kernels

        if tokens.is_cuda and tokens.dtype != torch.float32:
            logits = torch.mm(tokens, self.weight.T, out_dtype=torch.float32)
        else:
            logits = tokens.float() @ self.weight.float().T
        return expert_kernels.select_experts(logits, self.bias, self.e_score_correction_bias, self.experts)

    def _within_best_groups(self, scores: Tensor) -> Tensor:
        """Returns the corrected scores, with minus infinity outside the groups whose two best experts are best."""
        assert self.experts.groups and self.e_score_correction_bias is not None
        groups, kept_groups = self.experts.groups
        grouped = (scores + self.e_score_correction_bias).unflatten(1, (groups, -1))
        best = grouped.topk(2).values.sum(2).topk(kept_groups).indices
        is_kept = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, True)
        return grouped.masked_fill(~is_kept[..., None], -torch.inf).flatten(1)


class _AttachLoss(torch.autograd.Function):
    """Passes a tensor on, and adds a loss to the backward pass that goes through it, on any pipeline stage."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, loss: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones(())
