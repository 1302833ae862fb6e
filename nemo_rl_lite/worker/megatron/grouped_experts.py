"""A rank's experts as stacked matrices, for tokens that come sorted by expert. Needs no Transformer Engine."""

from collections.abc import Sequence

import numpy as np
import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron.layers import LayerClasses
from nemo_rl_lite.worker.ops.attention_kernels import to_device

ALIGNMENT = 8
"""PyTorch's grouped matrix multiply needs rows of whole 16 bytes."""


class GroupedMLP(torch.nn.Module):
    """With the parts and the arguments of Megatron's `TEGroupedMLP`."""

    def __init__(self, plan: Plan, count: int, config: TransformerConfig, **_: object) -> None:
        super().__init__()
        self.linear_fc1 = GroupedLinear(plan, count, config.hidden_size, 2 * config.moe_ffn_hidden_size)
        self.activation_func = LayerClasses.of(plan).activation()
        self.linear_fc2 = GroupedLinear(plan, count, config.moe_ffn_hidden_size, config.hidden_size)

    def forward(self, tokens: Tensor, tokens_per_expert: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        counts, weights = tokens_per_expert.tolist(), weights[:, None].to(tokens.dtype)
        both, bias = self.linear_fc1(tokens, counts)
        activated = self.activation_func(both if bias is None else both + bias)
        out, bias = self.linear_fc2(activated * weights, counts)
        return out if bias is None else out + bias * weights, None


class GroupedLinear(torch.nn.Module):
    """The experts' rows follow one another in one matrix, which the optimizer shards like any other."""

    def __init__(self, plan: Plan, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.count, self.grouped = count, plan.kernels.grouped_gemm
        self.weight = torch.nn.Parameter(torch.empty(count * outputs, inputs, dtype=getattr(torch, plan.precision)))
        self.bias = torch.nn.Parameter(self.weight.new_empty(count * outputs)) if plan.model.other_biases else None
        mark_as_experts(plan, self)

    def forward(self, tokens: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        """Also each token's bias, which is not added yet."""
        out = grouped_product(tokens, self.weight.unflatten(0, (self.count, -1)), counts, self.grouped)
        if self.bias is None:
            return out, None
        biases = self.bias.view(self.count, -1).unbind()
        return out, torch.cat([bias.expand(count, -1) for bias, count in zip(biases, counts, strict=True)])


def grouped_product(tokens: Tensor, weights: Tensor, counts: Sequence[int], grouped: bool) -> Tensor:
    """Each expert's run of tokens times its matrix. `weights` are [experts, outputs, inputs]."""
    aligned = all(side % ALIGNMENT == 0 for side in weights.shape[1:])
    if grouped and aligned and tokens.is_cuda and tokens.dtype == torch.bfloat16 and len(tokens):
        ends = to_device(np.cumsum(counts, dtype=np.int32), tokens.device)
        transposed = weights.mT
        if 0 in counts and transposed.requires_grad and torch.is_grad_enabled():
            # On Blackwell, an idle expert's gradient is left unwritten.
            idle = to_device(np.flatnonzero(np.equal(counts, 0)), tokens.device)
            transposed.register_hook(lambda gradient: gradient.index_fill_(0, idle, 0))
        return torch.nn.functional.grouped_mm(tokens, transposed, offs=ends)
    return torch.cat([run.matmul(weight.T) for run, weight in zip(tokens.split(counts), weights.unbind(), strict=True)])


def mark_as_experts(plan: Plan, module: torch.nn.Module) -> None:
    """Their gradients are summed over the ranks that hold the same experts, which with TP or EP are not DP's."""
    for parameter in module.parameters():
        vars(parameter)["allreduce"] = plan.layout.ep == 1 and plan.layout.tp == 1
