"""Run by test_kernels.py, with TRITON_INTERPRET=1."""

import copy
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from nemo_rl_lite.protocol.types import SamplingParams
from nemo_rl_lite.worker.generation.token_sampling import sample_tokens
from nemo_rl_lite.worker.megatron.layers import SwiGLU
from nemo_rl_lite.worker.ops.logits import Logits, find_min_logit
from nemo_rl_lite.worker.worker import Worker
from tests.jobs import MEGATRON, plan_for
from tests.tiny import VOCAB, random_samples, save_tiny_model
from tests.worker.direct import sample_on, train_on
from tests.worker.generation.test_sampling import requests, tokens_of


def both(function):
    """With Triton, and with PyTorch."""
    with patch.dict(os.environ, TRITON_INTERPRET="0"):
        plain = function()
    return function(), plain


def check_vocabulary(dtype, setting):
    values, distribution = (3 * torch.randn(2, 4224)).to(dtype), SamplingParams(4100, 0.7, **setting)
    min_logit, expected = both(lambda: find_min_logit(values, distribution))
    torch.testing.assert_close(min_logit, expected, atol=0, rtol=0)
    logits = Logits(values, 4100, 0.7, min_logit)
    torch.testing.assert_close(*both(logits.block_logsumexp))
    arguments = logits.block_logsumexp().logsumexp(1), torch.tensor([values[0, :4100].argmax(), -5]), torch.randn(2)
    torch.testing.assert_close(*both(lambda: Logits(values.clone(), 4100, 0.7, min_logit).into_gradient(*arguments)))


def check_choice(setting):
    values, distribution = 3 * torch.randn(6, 4224), SamplingParams(4100, 0.7, **setting)
    seeds, positions = torch.randint(2**63 - 1, (6,)), torch.randint(5000, (6,))
    torch.testing.assert_close(*both(lambda: sample_tokens(values, distribution, seeds, positions)))


MODELS = {
    # One layer has a window, and both have sinks and biases.
    "gpt_oss": {"num_attention_heads": 6, "head_dim": 24, "sliding_window": 3},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "num_hidden_layers": 1},
    "deepseek_v3": {"first_k_dense_replace": 1, "n_routed_experts": 9, "n_group": 3},
}


def check_model(family, folder):
    """A whole worker, with each kernel in its place. With Qwen3-MoE it has LoRA's adapters, at random."""
    model = save_tiny_model(family, folder / "model", **{"num_hidden_layers": 2} | MODELS[family])
    plan = plan_for(model, {f"{MEGATRON}.peft.enabled": family == "qwen3_moe"}, length=600)
    worker = Worker(plan, 0, f"file://{folder}/meet", model)
    for name, parameter in worker.backend.model.named_parameters():
        if name.endswith("adapter.up"):
            parameter.data.normal_(0, 0.05)
    samples = random_samples(lone=(3,), groups=((4, (3, 1)),))

    def gradient():
        train_on(worker, samples, VOCAB)
        return {
            name: one.main_grad.clone() for name, one in worker.backend.model.named_parameters() if one.requires_grad
        }

    torch.testing.assert_close(*both(gradient), atol=1e-4, rtol=1e-4)
    worker.sampler.runner.rope.fused = False  # long prompts would take minutes
    for module in worker.backend.model.modules():
        if isinstance(module, SwiGLU):
            module.fused = False
    asked = requests(lengths=(1, 530), size=2, new_tokens=4)
    asked[0] = replace(asked[0], history=(7,) * 270)  # its own keys are split too
    with patch.dict(os.environ, TRITON_INTERPRET="0"):
        first = sample_on(worker, asked, continues=False)
        asked = [
            replace(one, history=(*one.history, *got.tokens.tolist())) for one, got in zip(asked, first, strict=True)
        ]
        plain = copy.deepcopy(worker.sampler.scheduler)
        expected = sample_on(worker, asked, continues=True)
    worker.sampler.scheduler = plain
    ours = sample_on(worker, asked, continues=True)
    assert tokens_of(ours) == tokens_of(expected)
    for one, other in zip(ours, expected, strict=True):
        np.testing.assert_allclose(one.logprobs, other.logprobs, atol=1e-5)
        assert one.routes == other.routes


def check_head():
    for setting in ({}, {"top_k": 5}, {"top_p": 0.9}, {"top_k": 40, "top_p": 0.5}):
        check_vocabulary(torch.float32, setting)
        check_vocabulary(torch.bfloat16, setting)
        check_choice(setting)


if __name__ == "__main__":
    torch.manual_seed(0)
    for family in MODELS:  # a process can be a worker only once
        if not (child := os.fork()):
            with tempfile.TemporaryDirectory() as scratch:
                check_model(family, Path(scratch))
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, family
    check_head()
