"""AdamW on plain tensors, also with moments that stay in host memory between updates."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from nemo_rl_lite.config.policy import OptimizerConfig
from nemo_rl_lite.planning.plan import OFFLOAD_PIECE_NUMBERS


def update(
    weights: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    updates: int,
    adam: OptimizerConfig,
    lr: float,
    weight_decay: float,
) -> None:
    """`updates` counts those before this one."""
    steps = [torch.full((), float(updates), device=tensor.device) for tensor in weights]
    adamw(
        weights,
        gradients,
        means,
        squares,
        [],
        steps,
        fused=True,
        amsgrad=False,
        beta1=adam.adam_beta1,
        beta2=adam.adam_beta2,
        lr=lr,
        weight_decay=weight_decay,
        eps=adam.adam_eps,
        maximize=False,
    )


def host_zeros_like(shard: Tensor) -> Tensor:
    return torch.zeros(shard.shape, dtype=shard.dtype, device="cpu", pin_memory=shard.is_cuda)


@torch.no_grad()
def update_in_pieces(
    shard: Tensor, moments: Mapping[str, Tensor], updates: int, adam: OptimizerConfig, lr: float, weight_decay: float
) -> None:
    """The copies back may still be under way when this returns."""
    assert shard.grad is not None
    tensors = (shard, shard.grad, moments["exp_avg"], moments["exp_avg_sq"])
    pieces = (tensor.view(-1).split(OFFLOAD_PIECE_NUMBERS) for tensor in tensors)
    for weights, gradient, host_means, host_squares in zip(*pieces, strict=True):
        means = host_means.to(shard.device, non_blocking=True, copy=True)
        squares = host_squares.to(shard.device, non_blocking=True, copy=True)
        update([weights], [gradient], [means], [squares], updates, adam, lr, weight_decay)
        host_means.copy_(means, non_blocking=True)
        host_squares.copy_(squares, non_blocking=True)
