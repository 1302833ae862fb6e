"""A rank's experts as stacked matrices, for tokens that come sorted by expert. Needs no Transformer Engine."""

from collections.abc import Sequence

import numpy as np
import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron.layers import LayerClasses
from nemo_rl_lite.worker.ops.device import to_device

ALIGNMENT = 8
"""PyTorch's grouped matrix multiply needs rows of whole 16 bytes."""


class GroupedMLP(torch.nn.Module):
    """The local experts' MLPs, with the submodules and the arguments of Megatron's `TEGroupedMLP`."""

    def __init__(self, plan: Plan, local_experts: int, config: TransformerConfig, **_: object) -> None:
        super().__init__()
        fc1_outputs = (plan.model.mlp_matrices - 1) * config.moe_ffn_hidden_size
        self.linear_fc1 = GroupedLinear(plan, local_experts, config.hidden_size, fc1_outputs)
        self.activation_func = LayerClasses.of(plan).activation()
        self.linear_fc2 = GroupedLinear(plan, local_experts, config.moe_ffn_hidden_size, config.hidden_size)

    def forward(self, tokens: Tensor, tokens_per_expert: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        host_counts = tokens_per_expert.tolist()
        weights = weights[:, None].to(tokens.dtype)
        gate_up, bias = self.linear_fc1(tokens, host_counts)
        if bias is not None:
            gate_up = gate_up + bias
        out, bias = self.linear_fc2(self.activation_func(gate_up) * weights, host_counts)
        if bias is not None:
            out = out + bias * weights
        return out, None


class GroupedLinear(torch.nn.Module):
    """One linear layer of all local experts. Their weights are stacked in one matrix, which shards like any other."""

    def __init__(self, plan: Plan, local_experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.local_experts = local_experts
        self.grouped_gemm = plan.kernels.grouped_gemm
        self.weight = torch.nn.Parameter(
            torch.empty(local_experts * outputs, inputs, dtype=getattr(torch, plan.precision))
        )
        self.bias = (
            torch.nn.Parameter(self.weight.new_empty(local_experts * outputs)) if plan.model.other_biases else None
        )
        mark_as_experts(plan, self)

    def forward(self, tokens: Tensor, tokens_per_expert: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        """Returns the product and each token's bias, which is not added yet."""
        out = grouped_product(
            tokens, self.weight.unflatten(0, (self.local_experts, -1)), tokens_per_expert, self.grouped_gemm
        )
        if self.bias is None:
            return out, None
        biases = self.bias.view(self.local_experts, -1).unbind()
        return out, torch.cat([bias.expand(length, -1) for bias, length in zip(biases, tokens_per_expert, strict=True)])


def grouped_product(tokens: Tensor, weights: Tensor, tokens_per_expert: Sequence[int], grouped_gemm: bool) -> Tensor:
    """Returns each expert's tokens times its matrix. `weights` are [experts, outputs, inputs]."""
    aligned = all(side % ALIGNMENT == 0 for side in weights.shape[1:])
    if grouped_gemm and aligned and tokens.is_cuda and tokens.dtype == torch.bfloat16 and len(tokens):
        ends = to_device(np.cumsum(tokens_per_expert, dtype=np.int32), tokens.device)
        transposed = weights.mT
        if 0 in tokens_per_expert and transposed.requires_grad and torch.is_grad_enabled():
            # On Blackwell, an idle expert's gradient is left unwritten.
            idle = to_device(np.flatnonzero(np.equal(tokens_per_expert, 0)), tokens.device)
            transposed.register_hook(lambda gradient: gradient.index_fill_(0, idle, 0))
        return torch.nn.functional.grouped_mm(tokens, transposed, offs=ends)
    by_expert = zip(tokens.split(tokens_per_expert), weights.unbind(), strict=True)
    return torch.cat([inputs.matmul(weight.T) for inputs, weight in by_expert])


def mark_as_experts(plan: Plan, module: torch.nn.Module) -> None:
    """Has a module's gradients summed over the ranks with the same experts, which with TP or EP are not DP's."""
    for parameter in module.parameters():
        vars(parameter)["allreduce"] = plan.layout.ep == 1 and plan.layout.tp == 1
