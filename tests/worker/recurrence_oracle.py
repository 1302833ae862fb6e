"""Random packed inputs for a recurrent layer, and its definition, one sample and one token at a time."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F

from nemo_rl_lite.planning.layout import Padding
from nemo_rl_lite.planning.packing import Segment, pack
from nemo_rl_lite.worker.ops.attention_context import RecurrentInputs
from nemo_rl_lite.worker.ops.recurrence import Recurrence


def random_case(shape, seed, longest=150):
    """Returns segments, their microbatch, and inputs in which the padding is as random as the rest."""
    random = np.random.default_rng(seed)
    segments = []
    for _ in range(random.integers(1, 4)):
        root = len(segments)
        for parent in [None, *[root] * random.integers(4)]:
            length = random.integers(1, random.choice([3, 20, longest]))
            segments.append(Segment(np.zeros(length), np.zeros(length), parent))
    divisor = int(random.choice([1, 2, 6]))
    batch = pack(segments, Padding(divisor, 16 * divisor))
    tokens = len(batch.tokens)
    torch.manual_seed(seed)
    is_mamba = shape.kind == "mamba"
    inputs = RecurrentInputs(
        index=0,
        qkv=torch.randn(tokens, shape.conv_channels),
        log_decay=-torch.rand(tokens, shape.heads) * torch.logspace(-2, 1, shape.heads),
        beta=torch.rand(tokens, shape.heads),
        conv_weight=torch.randn(shape.conv_channels, shape.conv_width) / 2,
        conv_bias=torch.randn(shape.conv_channels) if is_mamba else None,
        skip=torch.randn(shape.heads) if is_mamba else None,
    )
    return segments, batch, inputs


def assert_recurrence_is_as_defined(shape, case, uses_fla=False, tolerance=1e-4):
    segments, batch, inputs = case
    recurrence = Recurrence(batch.scans, shape, SimpleNamespace(device="cpu", uses_fla=uses_fla))
    ours = _with_gradients(recurrence.outputs, inputs, torch.float32)
    expected = _with_gradients(lambda doubles: _by_definition(shape, segments, batch, doubles), inputs, torch.float64)
    for name, tensor in expected.items():
        assert (ours[name] - tensor).abs().max() <= tolerance * tensor.abs().max().clamp(min=1), name


def _with_gradients(function, inputs, dtype):
    given = {name: value for name, value in vars(inputs).items() if torch.is_tensor(value)}
    leaves = {name: value.to(dtype, copy=True).requires_grad_() for name, value in given.items()}
    out = function(replace(inputs, **leaves))
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad((out * weights).sum(), list(leaves.values()))
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def _by_definition(shape, segments, batch, inputs):
    places = [np.flatnonzero((batch.segments == index) & (batch.counts > 0)) for index in range(len(segments))]
    out = inputs.qkv.new_zeros(len(inputs.qkv), shape.heads, shape.value_size)
    for segment, own in zip(segments, places, strict=True):
        whole = own if segment.parent is None else np.r_[places[segment.parent], own]
        out[own] = _one_sequence(shape, inputs, whole)[-len(own) :]
    return out


def _one_sequence(shape, inputs, tokens):
    padded = F.pad(inputs.qkv[tokens].T, (shape.conv_width - 1, 0))
    qkv = F.silu(F.conv1d(padded, inputs.conv_weight[:, None], inputs.conv_bias, groups=len(padded))).T
    query, key, value = qkv.split([shape.keys, shape.keys, shape.values], 1)
    value = value.unflatten(1, (shape.heads, 1, -1))
    query, key = (x.unflatten(1, (shape.key_heads, 1, -1)) for x in (query, key))
    query, key = (x.repeat_interleave(shape.heads // shape.key_heads, 1) for x in (query, key))
    if shape.kind == "delta":
        query, key = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
        query = query / shape.key_size**0.5
    state = value.new_zeros(shape.heads, shape.key_size, shape.value_size)
    reads = []
    rates = (x[tokens, :, None, None] for x in (inputs.log_decay.exp(), inputs.beta))
    for q, k, v, decay, beta in zip(query, key, value, *rates, strict=True):
        state = state * decay
        state = state + k.mT @ (beta * (v - k @ state if shape.kind == "delta" else v))
        reads.append(q @ state)
    out = torch.stack(reads)[:, :, 0]
    return out if inputs.skip is None else out + inputs.skip[:, None] * value[:, :, 0]
