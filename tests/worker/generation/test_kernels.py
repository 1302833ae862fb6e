"""The Triton kernels, in the interpreter against PyTorch, and compiled for Hopper."""

import os
import sys

import numpy as np
import pytest

from nemo_rl_lite.doctor.probes import move_cache
from tests.jobs import ROOT, finished, plan_for
from tests.ranks import policy_for
from tests.worker.generation.test_sampling import requests, tokens_of


def in_its_own_process(module, **environment):
    """Triton decides whether to interpret when it is imported."""
    finished([sys.executable, "-m", f"tests.worker.generation.{module}"], cwd=ROOT, env=os.environ | environment)


def test_kernels_match_pytorch_in_the_interpreter():
    in_its_own_process("interpret", TRITON_INTERPRET="1")


def test_kernels_compile_for_hopper(tmp_path):
    in_its_own_process("compile_for_hopper", TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize("setting", [{}, {"policy.generation.top_p": 0.9, "policy.generation.top_k": 50}], ids=str)
def test_the_graphed_sampler_gives_the_cpu_s_samples_also_after_its_cache_has_moved(models, setting):
    asked = requests(lengths=(1, 17, 600), size=20, new_tokens=40)
    with policy_for(plan_for(models("wide"), setting, length=1024)) as policy:
        expected = policy.sample(asked)
    with policy_for(
        plan_for(models("wide"), setting, length=1024, device="cuda", precision="float32", workers=1)
    ) as policy:
        for _ in range(2):
            completions = policy.sample(asked)
            assert tokens_of(completions) == tokens_of(expected)
            for ours, theirs in zip(completions, expected, strict=True):
                np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-3)
            policy.workers.apply(move_cache)
        [graphs] = policy.workers.apply(
            lambda worker: [bool(one.graph) for [one] in worker.sampler._graphed_decoders.values()]
        )
        assert graphs and all(graphs)
