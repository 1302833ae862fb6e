"""What unmodified megatron-core 0.21 needs in order to run on CPU over gloo, and to run fast there."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from megatron.core import optimizer, parallel_state
from megatron.core.distributed import param_and_grad_buffer as buffers
from megatron.core.optimizer import clip_grads
from megatron.core.tensor_parallel import layers
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe import moe_utils, token_dispatcher

from nemo_rl_lite.worker.ops.matmul import product
from nemo_rl_lite.worker.ops.norm import sum_of_squares


def install() -> None:
    """Patches this process for good."""
    patches: list[tuple[object, str, object]] = [
        # Schedules and the optimizer name the CUDA device literally.
        (torch.cuda, "current_device", lambda: "cpu"),
        (torch, "tensor", _without_cuda(torch.tensor)),
        (torch, "zeros", _without_cuda(torch.zeros)),
        (torch.Tensor, "cuda", lambda self, *args, **kwargs: self),
        (torch.cuda, "synchronize", lambda *args: None),
        # DDP and the experts' dispatcher use streams.
        (torch.cuda, "current_stream", _NoStream),
        (torch.cuda, "Stream", _NoStream),
        (torch.cuda, "stream", lambda stream: contextlib.nullcontext()),
        (token_dispatcher, "maybe_move_tensor_to_cpu", _already_on_cpu),
        # Recompute saves the CUDA generator. Skipping that is sound, since there is no dropout.
        (megatron_random, "_get_cuda_rng_state", lambda *args, **kwargs: None),
        (megatron_random, "_set_cuda_rng_state", lambda *args, **kwargs: None),
        (torch.Tensor, "type", _cuda_names_for_the_optimizer(torch.Tensor.type)),
        (layers, "_linear_forward", _linear_forward),
        (torch.Tensor, "matmul", product),  # as its linear layers' backward pass spells it
        (buffers, "dist_reduce_scatter_func", _unless_alone(buffers.dist_reduce_scatter_func)),
        (buffers, "dist_all_gather_func", _unless_alone(buffers.dist_all_gather_func)),
        (parallel_state, "create_group", _sharing_groups_of_one(parallel_state.create_group)),
        (clip_grads, "l2_norm_impl", _l2_norm),
        # Where Transformer Engine is installed, Megatron takes its kernels for these, whatever the device.
        (optimizer, "USING_PYTORCH_OPTIMIZER", True),
        (layers, "HAVE_TE", False),
        (moe_utils, "te_general_gemm", None),
    ]
    for owner, name, replacement in patches:
        patch.object(owner, name, replacement).start()  # fails if the name is gone


def _unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Skips one of DDP's in-place collectives in a group of one, where gloo would copy the buffer three times."""

    def call(output: torch.Tensor, source: torch.Tensor, group: Any, **options: Any) -> Any:
        return None if group.size() == 1 else collective(output, source, group=group, **options)

    return call


def _sharing_groups_of_one(create_group: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron makes some 25 groups, many of one rank. Each of gloo's has a thread that wakes every 10 ms."""
    by_rank: dict[int, Any] = {}

    def create(ranks: Sequence[int], **options: Any) -> Any:
        if len(ranks) != 1:
            return create_group(ranks, **options)
        [rank] = ranks
        if rank not in by_rank:
            by_rank[rank] = create_group(ranks, **options)
        return by_rank[rank]

    return create


def _linear_forward(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, _: object) -> torch.Tensor:
    output = product(inputs, weight.T)
    return output if bias is None else output + bias


def _already_on_cpu(value: Any, as_numpy: bool = False, **_: object) -> Any:
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


def _l2_norm(_: int, __: object, lists: list[list[torch.Tensor]], *___: object) -> tuple[torch.Tensor, None]:
    return torch.tensor([sum_of_squares(lists[0]) ** 0.5]), None


class _NoStream:
    """Stands in for a CUDA stream, and for its events."""

    def __init__(self, *args: object, **kwargs: object) -> None: ...
    def wait_stream(self, stream: object) -> None: ...
    def synchronize(self) -> None: ...
    def record_event(self) -> "_NoStream":
        return self


def _without_cuda(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def build(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return build


def _cuda_names_for_the_optimizer(real_type: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the distributed optimizer CUDA's type names: it compares `param.type()` with "torch.cuda.FloatTensor"."""

    def type_name(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        name = real_type(self, *args, **kwargs)
        in_optimizer = sys._getframe(1).f_globals["__name__"].startswith("megatron.core.optimizer")
        return name.replace("torch.", "torch.cuda.") if isinstance(name, str) and in_optimizer else name

    return type_name
