"""A recurrent layer's kernels from flash-linear-attention, which are written in Triton."""

from typing import Any

import numpy as np
import torch
from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.norm.layernorm_gated import rmsnorm_fn
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gla import chunk_gla
from fla.ops.kda import chunk_kda
from fla.ops.simple_gla import chunk_simple_gla
from fla.utils import IS_NVIDIA_HOPPER, TRITON_ABOVE_3_7_1
from torch import Tensor

from nemo_rl_lite.models.architecture import Recurrent
from nemo_rl_lite.worker.ops.device import to_device

BACKWARD_IS_MISCOMPILED = IS_NVIDIA_HOPPER and not TRITON_ABOVE_3_7_1
"""The library refuses the backward pass of its kernels with one decay for each head there, as it gives wrong results.

Its kernels with a decay for each of a key's channels are not affected, and compute the same if those are all equal.
"""


class FlaScan:
    """The `Scan` for a GPU."""

    def __init__(self, lengths: np.ndarray, shape: Recurrent, device: str, trains: bool) -> None:
        """All of the trainer's passes take the same kernels, so that recompute and old log-probs round alike."""
        self.shape = shape
        self.by_channel = BACKWARD_IS_MISCOMPILED and trains
        bounds = np.r_[0, lengths.cumsum()]
        # With its copy on the host, the library does not wait for the GPU.
        self._bounds = {"cu_seqlens": to_device(bounds, device), "cu_seqlens_cpu": torch.from_numpy(bounds)}

    def convolve(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out, _ = causal_conv1d(rows[None], weight, bias, activation="silu")
        return out[0]

    def scan(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        initial: Tensor | None,
        needs_state: bool,
    ) -> tuple[Tensor, Tensor | None]:
        shape = self.shape
        options: dict[str, Any] = {"initial_state": initial, "output_final_state": needs_state, **self._bounds}
        if self.by_channel:
            log_decay = log_decay[..., None].expand(-1, -1, shape.key_size)
        if shape.kind == "delta":
            kernel = chunk_kda if self.by_channel else chunk_gated_delta_rule
            inputs = [query, key, value, log_decay, beta]
            options["use_qk_l2norm_in_kernel"] = True
        else:
            kernel = chunk_gla if self.by_channel else chunk_simple_gla
            heads_per_key = shape.heads // shape.key_heads
            written = (value * beta[..., None]).to(value.dtype)
            inputs = [_repeated(query, heads_per_key), _repeated(key, heads_per_key), written, log_decay]
            options["scale"] = 1.0
        read, last = kernel(*(tensor[None].contiguous() for tensor in inputs), **options)
        return read[0], last


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, group_size: int, gates_last: bool) -> Tensor:
    return rmsnorm_fn(x, weight, None, gate, epsilon, group_size, norm_before_gate=gates_last)


def _repeated(keys: Tensor, times: int) -> Tensor:
    return keys[:, :, None].expand(-1, -1, times, -1).flatten(1, 2)
