"""The convolution and the scan of a recurrent layer in plain PyTorch.

The scan takes a chunk of tokens at a time. Within a chunk it is attention with a decay, made of matrix multiplies, and
only the state goes from one chunk to the next. All segments take their steps together.
"""

from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_lite.models.architecture import Recurrent
from nemo_rl_lite.planning.layout import ceil_div
from nemo_rl_lite.planning.packing import runs
from nemo_rl_lite.protocol.batch import starts_of
from nemo_rl_lite.worker.ops.device import to_device

CHUNK_SIZES = (16, 32, 64)
L2_EPSILON = 1e-6
LEAST_LOG_DECAY = -30.0
"""Less counts as nothing left. It is far below rounding, and a processor is slow with denormal numbers."""


class Scan(Protocol):
    """The kernels of a recurrent layer, for segments of given lengths that follow one another."""

    def convolve(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Returns SiLU of each channel's causal convolution over [rows, channels]."""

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
        """Returns what each token reads, as [tokens, heads, value size], and each segment's last state if needed."""


def split_qkv(qkv: Tensor, shape: Recurrent) -> tuple[Tensor, Tensor, Tensor]:
    """Returns views of [tokens, channels] as [tokens, key heads or heads, size]."""
    query, key, value = qkv.split([shape.keys, shape.keys, shape.values], 1)
    key_shape = (shape.key_heads, shape.key_size)
    return query.unflatten(1, key_shape), key.unflatten(1, key_shape), value.unflatten(1, (shape.heads, -1))


def normalized(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a delta net's queries and keys: of length 1, and the queries then scaled as in attention."""
    size = query.shape[-1]
    epsilon = L2_EPSILON / size
    return F.rms_norm(query, [size], eps=epsilon) / size, F.rms_norm(key, [size], eps=epsilon) * size**-0.5


class ChunkedScan:
    """A `Scan` in float32.

    The chunks are laid out step by step: every segment's first, then the second of those that have one, and so on. The
    longest segments come first, so the ones that go on are always the first.
    """

    def __init__(self, lengths: np.ndarray, shape: Recurrent, device: str) -> None:
        self.shape = shape
        self.chunk_size = next((size for size in CHUNK_SIZES if size >= lengths.mean()), CHUNK_SIZES[-1])
        chunks = ceil_div(lengths, self.chunk_size)
        longest_first = np.argsort(-chunks, kind="stable")
        places = np.argsort(longest_first)
        segments_by_step = (chunks > np.arange(chunks.max())[:, None]).sum(1)
        step, offset = np.divmod(runs(np.zeros_like(lengths), lengths), self.chunk_size)
        chunk = starts_of(segments_by_step)[step] + places.repeat(lengths)
        self._segments_by_step: list[int] = segments_by_step.tolist()
        self._slots = to_device(chunk * self.chunk_size + offset, device)
        self._longest_first = to_device(longest_first, device)
        self._places = to_device(places, device)

    def convolve(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = _CausalConv.apply(rows.float(), weight.float().T.contiguous())
        return F.silu(out if bias is None else out.add_(bias)).to(rows.dtype)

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
        query, key = query.float(), key.float()
        if shape.kind == "delta":
            query, key = normalized(query, key)
        if initial is not None:
            initial = initial.index_select(0, self._longest_first).unflatten(1, (shape.key_heads, -1))
        q, k, v, log_decay, beta = map(self._chunked, (query, key, value, log_decay[..., None], beta[..., None]))
        read, last = self._scan_chunks(q, k, v, log_decay, beta, initial, needs_state)
        read = read.flatten(1, 2).transpose(1, 2).flatten(0, 1).index_select(0, self._slots)
        return read, None if last is None else last.flatten(1, 2).index_select(0, self._places)

    def _chunked(self, tensor: Tensor) -> Tensor:
        """Returns [chunks, key heads, 1 or the heads of each, chunk size, size]. Zeros neither decay nor write."""
        chunks = sum(self._segments_by_step)
        slots = tensor.new_zeros(chunks * self.chunk_size, *tensor.shape[1:], dtype=torch.float32)
        slots.index_copy_(0, self._slots, tensor.float())
        by_head = slots.unflatten(0, (chunks, -1)).transpose(1, 2).contiguous()
        return by_head.unflatten(1, (self.shape.key_heads, -1))

    def _scan_chunks(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None, needs_state: bool
    ) -> tuple[Tensor, Tensor | None]:
        is_delta = self.shape.kind == "delta"
        decayed = log_decay.cumsum(3)
        since_start = _exp(decayed)
        until_end = _exp(decayed[..., -1:, :] - decayed)
        between = _exp((decayed - decayed.mT).tril()).tril()
        scores = (q @ k.mT) * between
        if is_delta:
            # What a token writes depends on what the earlier ones in its chunk wrote: a triangular system.
            overlaps = (k @ k.mT) * between * beta
            mixing = torch.linalg.solve_triangular(overlaps, beta[..., 0].diag_embed(), upper=False, unitriangular=True)
        else:
            mixing = beta

        reads = []
        last_states = []
        counts = self._segments_by_step
        steps = zip(*(x.split(counts) for x in (q, k, v, scores, mixing, since_start, until_end)), strict=True)
        for (q, k, v, scores, mixing, since_start, until_end), going_on in zip(steps, [*counts[1:], 0], strict=True):
            if is_delta:
                written = mixing @ (v if state is None else v.addcmul(since_start, k @ state, value=-1))
            else:
                written = mixing * v
            read = scores @ written
            reads.append(read if state is None else read.addcmul(since_start, q @ state))
            if going_on or needs_state:
                added = k.mT @ (written * until_end)
                state = added if state is None else added.addcmul(since_start[..., -1:, :], state)
                if going_on < len(state):
                    state, ended = state.tensor_split([going_on])
                    last_states.append(ended)
        return torch.cat(reads), torch.cat(last_states[::-1]) if needs_state else None


def _exp(log_decay: Tensor) -> Tensor:
    return F.threshold(log_decay, LEAST_LOG_DECAY, -torch.inf).exp()


class _CausalConv(torch.autograd.Function):
    """Convolves each channel of [rows, channels] with its column of [width, channels].

    `conv1d` would transpose the rows, and plan again for every length. Autograd would fill a copy for each shift.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(rows, taps)
        out = rows * taps[-1]
        for shift in range(1, len(taps)):
            out[shift:].addcmul_(rows[:-shift], taps[-1 - shift])
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        rows, taps = ctx.saved_tensors
        grad_rows = gradient * taps[-1]
        grad_taps = [(gradient * rows).sum(0)]
        for shift in range(1, len(taps)):
            grad_rows[:-shift].addcmul_(gradient[shift:], taps[-1 - shift])
            grad_taps.append((gradient[shift:] * rows[:-shift]).sum(0))
        return grad_rows, torch.stack(grad_taps[::-1])
