"""Checks that run the kernels in Triton's interpreter. Importing this changes the process, so only a fork may."""

import copy
import os
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from nemo_rl_lite.protocol.types import SamplingParams
from nemo_rl_lite.worker.generation.token_sampling import sample_tokens
from nemo_rl_lite.worker.megatron.layers import SwiGLU
from nemo_rl_lite.worker.ops.logits import Logits, find_min_logit
from nemo_rl_lite.worker.worker import Worker
from tests.tiny import VOCAB, random_samples
from tests.worker.direct import sample_on, train_on
from tests.worker.generation.gpu_plan import BurstPlan
from tests.worker.sampling import logprobs_of, make_requests, next_turn, tokens_of


def set_up_interpreter():
    # Triton's own functions, such as `tl.sum`, were made for the compiler before the fork set TRITON_INTERPRET.
    as_interpreted = cache(interpreter.InterpretedFunction)
    JITFunction.__call__ = lambda self, *arguments, **named: as_interpreted(self.fn)(*arguments, **named)
    # The interpreter patches all of the language again for each call, which would take most of its time.
    interpreter._patch_lang(set_up_interpreter)
    interpreter._patch_lang(tl.sum.fn)
    unpatch = Mock()
    interpreter._patch_lang = lambda function: unpatch


set_up_interpreter()
torch.set_num_threads(1)
torch.manual_seed(0)


def with_pytorch():
    return patch.dict(os.environ, TRITON_INTERPRET="0")


def assert_same_as_pytorch(function, **tolerances):
    with with_pytorch():
        expected = function()
    result = function()
    torch.testing.assert_close(result, expected, **tolerances)
    return result


def check_logits(setting):
    sampling = SamplingParams(4100, 0.7, **setting)
    check_softmax(torch.float32, sampling)
    check_softmax(torch.bfloat16, sampling)
    values = 3 * torch.randn(6, 4224)
    seeds = torch.randint(2**63 - 1, (6,))
    positions = torch.randint(5000, (6,))
    assert_same_as_pytorch(lambda: sample_tokens(values, sampling, seeds, positions))


def check_softmax(dtype, sampling):
    values = (3 * torch.randn(2, 4224)).to(dtype)
    min_logit = assert_same_as_pytorch(lambda: find_min_logit(values, sampling), atol=0, rtol=0)
    logits = Logits(values, sampling.vocab_size, sampling.temperature, min_logit)
    logsumexp = assert_same_as_pytorch(logits.block_logsumexp).logsumexp(1)
    targets = torch.tensor([values[0, : sampling.vocab_size].argmax(), -5])  # the second is on another rank
    grad_logprobs = torch.randn(2)
    assert_same_as_pytorch(
        lambda: replace(logits, values=values.clone()).into_gradient(logsumexp, targets, grad_logprobs)
    )


def check_worker(plan, rendezvous):
    with patch("os.sched_getaffinity", return_value={0}):  # for one thread
        worker = Worker(plan, 0, rendezvous, Path(plan.model_name))
    for name, parameter in worker.backend.model.named_parameters():
        if name.endswith("adapter.up"):
            parameter.data.normal_(0, 0.05)
    check_training(worker)
    check_sampling(worker)


def check_transformers_modules(plan, rendezvous):
    with patch("os.sched_getaffinity", return_value={0}):
        worker = Worker(plan, 0, rendezvous, Path(plan.model_name))
    requests = make_requests(prompt_lengths=(9,), group_size=2, new_tokens=2)
    assert_same_as_pytorch(lambda: logprobs_of(sample_on(worker, requests)), atol=1e-5, rtol=0)


def check_frozen_states(plan, rendezvous):
    """In a burst, the kernels leave the state of a sequence that has ended as PyTorch does."""
    with patch("os.sched_getaffinity", return_value={0}):
        worker = Worker(BurstPlan(**vars(plan)), 0, rendezvous, Path(plan.model_name))
    requests = make_requests(prompt_lengths=(5,), group_size=3, new_tokens=3)

    def states():
        with patch.object(BurstPlan, "padded_decode_rows", lambda _, rows: rows + 1):
            sample_on(worker, requests)
        return worker.sampler.runner.states.data[:, :4].clone()

    assert_same_as_pytorch(states)


def check_training(worker):
    samples = random_samples(lone=(3,), groups=((4, (3, 1)),))

    def gradients():
        train_on(worker, samples, VOCAB)
        parameters = worker.backend.model.named_parameters()
        return {name: parameter.main_grad.clone() for name, parameter in parameters if parameter.requires_grad}

    assert_same_as_pytorch(gradients, atol=1e-4, rtol=1e-4)


def check_sampling(worker):
    """Compares a second turn, whose long prompt and history PyTorch has cached."""
    worker.sampler.runner.rope.fused = False  # training has checked these kernels
    for module in worker.backend.model.modules():
        if isinstance(module, SwiGLU):
            module.fused = False
    requests = make_requests(prompt_lengths=(1, 530), group_size=2, new_tokens=4)
    requests[0] = replace(requests[0], history=(7,) * 270)  # so that a suffix's keys are split too
    with with_pytorch():
        requests = next_turn(requests, sample_on(worker, requests))
        after_first_turn = copy.deepcopy(worker.sampler.scheduler)
        caches = [memory.data.clone() for memory in worker.sampler.runner.caches]
        expected = sample_on(worker, requests, continues=True)
    worker.sampler.scheduler = after_first_turn
    for memory, earlier in zip(worker.sampler.runner.caches, caches, strict=True):
        memory.data.copy_(earlier)
    completions = sample_on(worker, requests, continues=True)
    assert tokens_of(completions) == tokens_of(expected)
    np.testing.assert_allclose(logprobs_of(completions), logprobs_of(expected), atol=1e-5)
    assert [completion.routes for completion in completions] == [completion.routes for completion in expected]
