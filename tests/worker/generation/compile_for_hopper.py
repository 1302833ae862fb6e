"""Run by test_kernels.py: each kernel's launch is compiled for an H100 in place of being run."""

import inspect
import re
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from nemo_rl_lite.models.architecture import Experts, Latent
from nemo_rl_lite.worker.generation import paged_attention_kernels, token_sampling_kernels
from nemo_rl_lite.worker.generation.decode_state import QueryTile
from nemo_rl_lite.worker.generation.token_sampling import INCREMENT, MIX_1, MIX_2
from nemo_rl_lite.worker.ops import expert_kernels, layer_kernels, logits_kernels
from nemo_rl_lite.worker.ops.expert_pairs import ExpertMatrices
from nemo_rl_lite.worker.ops.logits import Logits

SHARED_MEMORY = 227 * 1024
compiled = set()


def compile_launch(kernel, *arguments, grid, warmup, **named):
    options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | named
    constants = {one.name: given[one.name] for one in kernel.params if one.is_constexpr or given[one.name] is None}
    signature = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names}
    # As at run time, the compiler may count on aligned tensors. Only then does it keep several blocks in shared memory.
    aligned = {(at,): [["tt.divisibility", 16]] for at, name in enumerate(kernel.arg_names) if "*" in signature[name]}
    result = triton.compile(ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", 90, 32), options)
    assert result.asm["cubin"] and result.metadata.shared <= SHARED_MEMORY
    print(kernel.__name__, result.metadata.shared)
    compiled.add(kernel.__name__)


def launch_head(dtype):
    logits, floats, integers = torch.zeros(2, 151936, dtype=dtype), torch.zeros(64), torch.zeros(2, dtype=torch.int64)
    for min_logit in (None, logits_kernels.find_min_logit(logits, 151665, 0.7, 50, 0.9)):
        blocks = logits_kernels.block_logsumexp(logits, 151665, 0.7, min_logit)
        logits_kernels.into_gradient(logits, 151665, 0.7, min_logit, floats, integers, floats)
        token_sampling_kernels.sample_tokens(
            Logits(logits, 151665, 0.7, min_logit), blocks, integers, integers, INCREMENT, MIX_1, MIX_2
        )


def launch_attention(dtype):
    weights, floats = torch.zeros(128, dtype=dtype), torch.zeros(64)
    state = torch.zeros(8, 2, dtype=torch.int64)
    step = paged_attention_kernels.Step(weights, state, 65536, state, torch.zeros(2, 300, dtype=torch.int32))
    qkv = torch.zeros(2, 2, 8, 128, dtype=dtype)
    q = paged_attention_kernels.append(
        step, 3, qkv[:, :, :-2], qkv[:, :, -2], qkv[:, :, -1], floats, (weights, weights), 1e-6
    )
    paged_attention_kernels.attend(step, 3, q, QueryTile(6, 128), 0.1, window=128, sinks=weights)
    q, latent = torch.zeros(2, 16, 576, dtype=dtype), Latent(None, 512, 64, 128, True)
    paged_attention_kernels.attend(
        step,
        3,
        paged_attention_kernels.append_latent(step, 3, q, q, floats, latent, 1.0),
        QueryTile(16, 32),
        0.1,
        value_size=512,
    )


def launch_layers(dtype):
    x, floats = torch.zeros(2, 12, 128, dtype=dtype, requires_grad=True), torch.zeros(2, 12)
    layer_kernels.SwiGLU.apply(layer_kernels.Rotate.apply(x, floats, floats), 7.0, 1.702).sum().backward()
    layer_kernels.merge_attention(x, floats, x, floats, torch.arange(2))
    layer_kernels.index_add(x, x, torch.arange(2))


def launch_experts(dtype):
    logits, x = torch.zeros(64, 256), torch.zeros(64, 256, dtype=dtype)
    expert_kernels.choose(logits, x, None, Experts((0,), 256, 8, 128))
    chosen, weights = expert_kernels.choose(logits, None, logits, Experts((0,), 256, 8, 128, groups=(8, 4)))
    pairs = expert_kernels.TritonPairs(chosen, chosen, 0, 2, 256)
    pairs.product(x, ExpertMatrices.stacked(torch.zeros(2, 4, 256, dtype=dtype)))
    pairs.combine(pairs.product(x, ExpertMatrices.separate([x, x]), x), weights)


if __name__ == "__main__":
    with patch.object(JITFunction, "run", compile_launch):
        for launch in (launch_head, launch_attention, launch_layers, launch_experts):
            launch(torch.bfloat16)
    modules = token_sampling_kernels, expert_kernels, paged_attention_kernels, layer_kernels, logits_kernels
    launched = {name for module in modules for name in re.findall(r"^ +(_\w+)\[", inspect.getsource(module), re.M)}
    assert compiled == launched
