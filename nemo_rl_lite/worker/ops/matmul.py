"""The products with weight matrices that this project computes itself."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_lite.worker.ops.torch_compat import onednn_linear

FEW_TOKENS = 64
LARGE_MATRIX = 2**16
"""For a smaller matrix, oneDNN's set-up costs more than it saves."""


def product(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right`, where `right` is a matrix.

    PyTorch's own float32 product on CPU is MKL's, which leaves half of an AMD processor unused.
    """
    if not _suits_onednn(left, right):
        return left @ right
    tokens = left.flatten(0, -2)
    if len(tokens) > FEW_TOKENS or not right.T.is_contiguous():
        return onednn_linear(tokens, right.T).view(*left.shape[:-1], -1)
    # oneDNN repacks its second operand, which in a decode step had better be the few tokens than the weights.
    return onednn_linear(right.T, tokens).T.contiguous().view(*left.shape[:-1], -1)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with `product` in both directions where that is faster."""
    if not (inputs.is_cpu and inputs.dtype == torch.float32 and weight.numel() >= LARGE_MATRIX):
        return F.linear(inputs, weight, bias)
    output = _Linear.apply(inputs, weight) if torch.is_grad_enabled() else product(inputs, weight.T)
    return output if bias is None else output + bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return product(inputs, weight.T).detach()  # autograd would not let a model change a view in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        wants_inputs, wants_weight = ctx.needs_input_grad
        grad_inputs = product(gradient, weight) if wants_inputs else None
        grad_weight = product(gradient.flatten(0, -2).T, inputs.flatten(0, -2)) if wants_weight else None
        return grad_inputs, grad_weight


def accumulate_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to a float32 matrix in place."""
    if total.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    elif _suits_onednn(left, right):
        # Each chunk stays in the processor's cache.
        for total_chunk, left_chunk in zip(total.split(1024), left.split(1024), strict=True):
            total_chunk += onednn_linear(left_chunk, right.T)
    else:
        total.addmm_(left.float(), right.float())


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    if not left.is_cpu or left.dtype != torch.float32 or torch.is_grad_enabled():  # oneDNN's has no backward
        return False
    is_large = right.ndim == 2 and right.numel() >= LARGE_MATRIX
    return is_large and left.ndim > 1 and left.numel() > 0 and torch.backends.mkldnn.is_available()
