"""The kernels that run on CPU, against attention in float64 with autograd."""

import numpy as np
import pytest
import torch

from nemo_rl_lite.planning.packing import Spans
from nemo_rl_lite.worker.ops.attention_kernels import CpuFlashKernel, TiledKernel

SCALE = 0.3


def plain_attention(spans, q, k, v, causal, window):
    """Returns the output and its log-sum-exp."""
    outs = []
    lses = []
    keys_by_span = torch.tensor(spans.keys).split(spans.key_lengths.tolist())
    for queries, keys in zip(q.split(spans.query_lengths.tolist()), keys_by_span, strict=True):
        heads_per_kv_head = q.shape[1] // k.shape[1]
        scores = SCALE * torch.einsum("qhd,khd->qhk", queries, k[keys].repeat_interleave(heads_per_kv_head, 1))
        distance = torch.arange(len(keys) - len(queries), len(keys))[:, None, None] - torch.arange(len(keys))
        if causal:
            scores = scores.masked_fill((distance < 0) | (distance >= (window or len(keys))), -torch.inf)
        outs.append(torch.einsum("qhk,khd->qhd", scores.softmax(-1), v[keys].repeat_interleave(heads_per_kv_head, 1)))
        lses.append(scores.logsumexp(-1))
    return torch.cat(outs), torch.cat(lses)


@pytest.mark.parametrize("kernel", [TiledKernel, CpuFlashKernel])
@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 7), (True, 600), (False, None)])
def test_outputs_and_gradients_on_random_spans(kernel, causal, window):
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    for _ in range(12):
        query_lengths = random.choice([1, 1, 2, 20, 150], random.integers(1, 4))
        key_lengths = query_lengths + random.choice([0, 0, 5, 700], len(query_lengths))
        spans = Spans(
            np.arange(query_lengths.sum()), random.integers(0, 900, key_lengths.sum()), query_lengths, key_lengths
        )
        kv_heads = random.choice([1, 2, 4])
        q, dout = torch.randn(2, query_lengths.sum(), 4, 8)
        k, v = torch.randn(2, 900, kv_heads, 8)
        exact = [tensor.double().requires_grad_() for tensor in (q, k, v)]
        expected_out, expected_lse = plain_attention(spans, *exact, causal, window)
        expected = [expected_out, expected_lse, *torch.autograd.grad(expected_out, exact, dout.double())]

        attention = kernel(spans, causal, SCALE, torch.device("cpu"), window)
        out, lse = attention.forward(q, k, v)
        dk, dv = torch.zeros(2, *k.shape)
        dq = attention.backward(dout, q, k, v, out, lse, dk, dv)
        torch.testing.assert_close([out, lse, dq, dk, dv], expected, atol=2e-5, rtol=1e-5, check_dtype=False)
