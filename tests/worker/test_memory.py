"""What a rank keeps in memory."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_rl_lite.protocol.types import Request
from tests.jobs import plan_for
from tests.ranks import policy_for
from tests.tiny import load_hf, random_samples, save_tiny_model
from tests.worker.probes import NLL, assert_hf_gives
from tests.worker.sampling import assert_trainer_agrees, make_requests


def bytes_saved_for_backward(model, samples, cp):
    def watch(worker):
        weights = {parameter.untyped_storage().data_ptr() for parameter in worker.backend.model.parameters()}
        worker.saved = {}
        for module in worker.backend.model.modules():
            module.gradient_accumulation_fusion = False  # it needs attributes, which these hooks drop

        def record(tensor):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in weights:
                worker.saved[storage.data_ptr()] = storage.nbytes()
            return tensor

        torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor).__enter__()

    with policy_for(plan_for(model, cp=cp, length=2048, budget=4096)) as policy:
        policy.workers.apply(watch)
        policy.train_step(samples, NLL, 0)
        return max(policy.workers.apply(lambda worker: sum(worker.saved.values())))


def test_what_a_rank_saves_for_backward_falls_with_cp_and_holds_the_prompt_once(model):
    samples = random_samples(lone=(), groups=[(1500, [8] * 16)])
    whole = bytes_saved_for_backward(model, samples, cp=1)
    assert bytes_saved_for_backward(model, samples, cp=2) < 0.6 * whole
    assert whole < 1.15 * bytes_saved_for_backward(model, [replace(samples[0], group=None)], cp=1)


def test_gradients_and_the_kv_cache_take_turns_in_memory(model):
    def allocated(worker):
        [buffer] = worker.backend.optimizer.ddp.buffers
        return {
            "gradients": buffer.grad_data.untyped_storage().nbytes() > 0,
            "kv_cache": worker.sampler.runner.kv_cache.data.ndim > 1,
        }

    with policy_for(plan_for(model)) as policy:
        policy.workers.apply(lambda worker: setattr(type(worker.plan), "frees_gradients", True))  # as on a GPU
        for _ in range(2):
            policy.sample([Request(0, np.arange(5), 2, 0)])
            assert policy.workers.apply(allocated) == [{"gradients": False, "kv_cache": True}]
            policy.train_step(random_samples(), NLL, 0)
            assert policy.workers.apply(allocated) == [{"gradients": True, "kv_cache": False}]


def test_freeing_the_gradients_between_updates_changes_nothing(model):
    def grad_norms(between):
        with policy_for(plan_for(model, workers=2)) as policy:
            first = policy.train_step(random_samples(), NLL, 1e-2).grad_norm
            policy.workers.apply(between)
            return first, policy.train_step(random_samples(), NLL, 1e-2).grad_norm

    assert grad_norms(lambda worker: worker.backend.optimizer.free_gradients()) == grad_norms(lambda worker: None)


@pytest.mark.parametrize("changes", [{}, {"q_lora_rank": None, "rope_interleave": False, "v_head_dim": 20}], ids=str)
def test_mlas_kv_cache_holds_one_latent_vector_for_each_token(tmp_path, changes):
    model = save_tiny_model("deepseek_v3", tmp_path, **changes)
    samples = random_samples(lone=[30], groups=())
    requests = make_requests()
    with policy_for(plan_for(model)) as policy:
        completions = policy.sample(requests)
        [(numbers_per_token, _)] = policy.workers.apply(lambda worker: worker.sampler.runner.kv_cache.data.shape)
        assert numbers_per_token == 5 * (10 + 6)
        assert_trainer_agrees(policy, requests, completions)
        assert_hf_gives(load_hf(model), samples, policy.logprobs(samples))
