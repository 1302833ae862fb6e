"""The products with weight matrices that this project computes itself."""

import torch
from torch import Tensor

FEW_ROWS = 64
LARGE_MATRIX = 2**16
"""For a smaller one, oneDNN's set-up costs more than it saves."""


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, where `right` is a matrix.

    PyTorch's own float32 product on CPU is MKL's, which leaves half of an AMD processor unused.
    """
    if not _suits_onednn(left, right):
        return left @ right
    rows = left.flatten(0, -2)
    if len(rows) > FEW_ROWS or not right.T.is_contiguous():
        return _linear(rows, right.T).view(*left.shape[:-1], -1)
    # It repacks its second operand, which in a decode step had better be the few rows than the weights.
    return _linear(right.T, rows).T.contiguous().view(*left.shape[:-1], -1)


def accumulate_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    elif _suits_onednn(left, right):
        for part, rows in zip(total.split(1024), left.split(1024), strict=True):  # each stays in the cache
            part += _linear(rows, right.T)
    else:
        total.addmm_(left.float(), right.float())


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    plain = left.is_cpu and left.dtype == torch.float32 and not torch.is_grad_enabled()  # it has no backward
    plain = plain and torch.backends.mkldnn.is_available()
    return plain and right.ndim == 2 and right.numel() >= LARGE_MATRIX and left.ndim > 1 and left.numel() > 0


def _linear(inputs: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
