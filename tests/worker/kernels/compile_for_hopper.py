"""Compiles each kernel's launch for an H100, in place of running it."""

import inspect
import re
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from nemo_rl_lite.models.architecture import Experts, Latent, Recurrent
from nemo_rl_lite.worker.generation import (
    kv_cache_kernels,
    paged_attention_kernels,
    recurrent_kernels,
    token_sampling_kernels,
)
from nemo_rl_lite.worker.generation.decode_state import QueryTile
from nemo_rl_lite.worker.generation.token_sampling import INCREMENT, MIX_1, MIX_2
from nemo_rl_lite.worker.ops import expert_kernels, layer_kernels, logits_kernels
from nemo_rl_lite.worker.ops.attention_context import RecurrentInputs
from nemo_rl_lite.worker.ops.expert_pairs import ExpertMatrices
from nemo_rl_lite.worker.ops.logits import Logits

HOPPER = GPUTarget("cuda", 90, 32)
SHARED_MEMORY = 227 * 1024
KERNEL_MODULES = [
    token_sampling_kernels,
    expert_kernels,
    kv_cache_kernels,
    paged_attention_kernels,
    recurrent_kernels,
    layer_kernels,
    logits_kernels,
]


def compile_all():
    compiled = set()

    def launch(kernel, *arguments, grid, warmup, **named):
        compile_kernel(kernel, arguments, named)
        compiled.add(kernel.__name__)

    with patch.object(JITFunction, "run", launch):
        for launch_some in (launch_head, launch_attention, launch_layers, launch_experts, launch_recurrence):
            launch_some(torch.bfloat16)
    source = "".join(inspect.getsource(module) for module in KERNEL_MODULES)
    assert compiled == set(re.findall(r"^ +(_\w+)\[", source, re.MULTILINE))


def compile_kernel(kernel, arguments, named):
    options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | named
    signature = {}
    constants = {}
    attributes = {}
    for index, parameter in enumerate(kernel.params):
        value = given[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name] = "constexpr"
            constants[parameter.name] = value
            continue
        signature[parameter.name] = mangle_type(value)
        if torch.is_tensor(value):
            # As at run time, tensors count as aligned. Only then does shared memory hold several blocks.
            attributes[index,] = [["tt.divisibility", 16]]
    result = triton.compile(ASTSource(kernel, signature, constants, attributes), HOPPER, options)
    assert result.asm["cubin"]
    assert result.metadata.shared <= SHARED_MEMORY, kernel


def launch_head(dtype):
    values = torch.zeros(2, 151936, dtype=dtype)
    floats = torch.zeros(64)
    integers = torch.zeros(2, dtype=torch.int64)
    for min_logit in (None, logits_kernels.find_min_logit(values, 151665, 0.7, 50, 0.9)):
        block_lse = logits_kernels.block_logsumexp(values, 151665, 0.7, min_logit)
        logits_kernels.into_gradient(values, 151665, 0.7, min_logit, floats, integers, floats)
        logits = Logits(values, 151665, 0.7, min_logit)
        token_sampling_kernels.sample_tokens(logits, block_lse, integers, integers, INCREMENT, MIX_1, MIX_2)


def launch_attention(dtype):
    weights = torch.zeros(128, dtype=dtype)
    floats = torch.zeros(64)
    state = torch.zeros(8, 2, dtype=torch.int64)
    step = kv_cache_kernels.DecodeStep(weights, state, 65536, state, torch.zeros(2, 300, dtype=torch.int32))
    qkv = torch.zeros(2, 2, 8, 128, dtype=dtype)
    q = kv_cache_kernels.append(
        step, 3, qkv[:, :, :-2], qkv[:, :, -2], qkv[:, :, -1], floats, 1.0, (weights, weights), 1e-6
    )
    paged_attention_kernels.attend(step, 3, q, QueryTile(6, 128), 0.1, window=128, sinks=weights)
    wide = torch.zeros(2, 2, 10, 256, dtype=dtype)  # Qwen3.5's
    q = kv_cache_kernels.append(step, 3, wide[:, :, :-2], wide[:, :, -2], wide[:, :, -1], floats[:0], 1.0)
    paged_attention_kernels.attend(step, 3, q, QueryTile(8, 128), 0.1, soft_cap=50.0)
    paged_attention_kernels.attend(step, 3, torch.zeros(2, 16, 512, dtype=dtype), QueryTile(8, 32), 1.0)  # Gemma 4's
    q = torch.zeros(2, 16, 576, dtype=dtype)
    q = kv_cache_kernels.append_latent(step, 3, q, q, floats, Latent(None, 512, 64, 128, True), 1.0)
    paged_attention_kernels.attend(step, 3, q, QueryTile(16, 32), 0.1, value_size=512)


def launch_layers(dtype):
    x = torch.zeros(2, 12, 128, dtype=dtype, requires_grad=True)
    floats = torch.zeros(2, 12)
    layer_kernels.SwiGLU.apply(layer_kernels.Rotate.apply(x, floats, floats), 7.0, 1.702).sum().backward()
    layer_kernels.merge_attention(x, floats, x, floats, torch.arange(2))
    layer_kernels.index_add(x, x, torch.arange(2))


def launch_recurrence(dtype):
    floats = torch.zeros(2, 32)
    integers = torch.zeros(10, 2, dtype=torch.int64)
    for kind, value_size in (("mamba", 80), ("delta", 128)):
        shape = Recurrent((0,), kind, 32, 8, 128, value_size, 4)
        x = torch.zeros(2, shape.conv_channels, dtype=dtype)
        bias, skip = (x, floats) if kind == "mamba" else (None, None)
        inputs = RecurrentInputs(3, x, floats, floats, x, bias, skip)
        recurrent_kernels.step(inputs, shape, floats, integers, 64, integers)


def launch_experts(dtype):
    logits = torch.zeros(64, 256)
    x = torch.zeros(64, 256, dtype=dtype)
    expert_kernels.select_experts(logits, x, None, Experts((0,), 256, 8, 128))
    chosen, weights = expert_kernels.select_experts(logits, None, logits, Experts((0,), 256, 8, 128, groups=(8, 4)))
    pairs = expert_kernels.TritonPairs(chosen, chosen, 0, 2, 256)
    pairs.product(x, ExpertMatrices.stacked(torch.zeros(2, 4, 256, dtype=dtype)))
    pairs.combine(pairs.product(x, ExpertMatrices.separate([x, x]), x), weights)
