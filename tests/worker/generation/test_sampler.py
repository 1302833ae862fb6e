"""The sampler against Hugging Face and against the trainer."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from nemo_rl_lite.protocol.types import StopCriteria
from tests.jobs import plan_for
from tests.ranks import policy_for
from tests.tiny import FAMILIES, MOE_FAMILIES, hf_logprobs, load_hf, weights_in
from tests.worker.probes import NLL
from tests.worker.sampling import as_samples, assert_trainer_agrees, make_requests, next_turn, tokens_of, watch_sampler

GENERATION = "policy.generation"


@pytest.mark.parametrize("family", FAMILIES + MOE_FAMILIES)
@torch.no_grad()
def test_logprobs_match_hugging_face(models, family):
    requests = make_requests()
    with policy_for(plan_for(models(family), {f"{GENERATION}.temperature": 0.7})) as policy:
        completions = policy.sample(requests)
    hf_model = load_hf(models(family))
    for sample, completion in zip(as_samples(requests, completions), completions, strict=True):
        expected = hf_logprobs(hf_model, sample, 0.7, policy.tokenizer.vocab_size)
        np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)


def test_preempted_sequences_give_the_same_samples(model, one_rank_policy):
    requests = make_requests(group_size=6, new_tokens=60)
    with policy_for(plan_for(model, {f"{GENERATION}.kv_cache_tokens": 176}, length=112)) as policy:
        sampler_work = watch_sampler(policy)
        assert tokens_of(policy.sample(requests)) == tokens_of(one_rank_policy.sample(requests))
        [work] = sampler_work()
    assert work.preemptions > 0
    assert work.recomputed_tokens > 0


def test_a_later_turn_computes_only_the_tokens_that_the_kv_cache_lacks(model):
    requests = make_requests()
    tool_output = (5, 6, 7)
    with policy_for(plan_for(model)) as policy:
        later = next_turn(requests, policy.sample(requests), tool_output)
        sampler_work = watch_sampler(policy)
        assert_trainer_agrees(policy, later, policy.sample(later, continues=True))
        [work] = sampler_work()
    assert work.prefilled_tokens == 0
    # The last sampled token was never fed, and the tool's last token is fed by the first decode step.
    assert work.recomputed_tokens == len(requests) * len(tool_output)


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("setting", [{"temperature": 0.5}, {"top_k": 2}, {"top_p": 0.8}], ids=str)
def test_sampler_and_trainer_use_one_distribution(model, setting, tp):
    requests = make_requests()
    settings = {f"{GENERATION}.{key}": value for key, value in setting.items()}
    with policy_for(plan_for(model, settings, tp=tp)) as policy:
        completions = policy.sample(requests)
        assert_trainer_agrees(policy, requests, completions)
        unlikely = [replace(completion, tokens=completion.tokens[::-1]) for completion in completions]
        update = policy.train_step(as_samples(requests, unlikely), NLL, 0, policy.sampling_distribution)
    assert np.isfinite([update.metrics["loss"], update.grad_norm]).all()


@pytest.mark.parametrize("layout", [{"workers": 4}, {"tp": 2, "sp": True, "workers": 4}], ids=str)
def test_ranks_sample_independently_and_as_one_rank_would(model, one_rank_policy, layout):
    requests = make_requests(prompt_lengths=[9], group_size=4)
    expected = tokens_of(one_rank_policy.sample(requests))
    assert len({tuple(tokens[:6]) for tokens in expected}) == 4
    with policy_for(plan_for(model, layout)) as policy:
        assert tokens_of(policy.sample(requests)) == expected


def test_an_id_that_the_tokenizer_lacks_is_never_sampled_or_trained(models, tmp_path):
    folder = shutil.copytree(models("llama"), tmp_path / "model")
    weights = weights_in(folder)
    weights["lm_head.weight"][-2] = 100
    weights["lm_head.weight"][-1] = -100  # so one of the two logits is huge
    save_file(weights, folder / "model.safetensors")
    requests = make_requests()
    with policy_for(plan_for(folder, tp=2)) as policy:
        completions = policy.sample(requests)
        assert max(map(max, tokens_of(completions))) < policy.tokenizer.vocab_size < 331
        assert_trainer_agrees(policy, requests, completions)


def test_every_stop_token_stops_and_is_exported(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 9]}))
    with policy_for(plan_for(folder)) as policy:
        completions = policy.sample(make_requests(group_size=20, new_tokens=100))
        policy.export_hf(tmp_path / "hf")
    stops = [1, 3, 9]  # 3 ends the template's turns
    assert sorted({completion.tokens[-1] for completion in completions if completion.stopped}) == stops
    for completion in completions:
        before_stop = completion.tokens[:-1] if completion.stopped else completion.tokens
        assert not np.isin(before_stop, stops).any()
    assert load_hf(tmp_path / "hf").generation_config.eos_token_id == stops


def find_two_token_string(sequences, tokenizer):
    """Returns an ASCII string of two tokens, the index of the sequence that holds it, and where it ends there."""
    for index, tokens in enumerate(sequences):
        for end in range(4, 18):
            string = tokenizer.decode(tokens[end - 2 : end], skip_special_tokens=False)
            if string.isascii() and len(string) > 1:
                return string, index, end
    raise AssertionError("No two tokens in a row are ASCII.")


def test_a_stop_string_ends_with_the_token_that_completes_it(one_rank_policy):
    tokenizer = one_rank_policy.tokenizer.backend
    unstopped = tokens_of(one_rank_policy.sample(make_requests(), StopCriteria()))
    string, index, end = find_two_token_string(unstopped, tokenizer)
    completion = one_rank_policy.sample(make_requests(), StopCriteria(frozenset(), (string,), tokenizer))[index]
    assert completion.stopped
    assert completion.tokens.tolist() == unstopped[index][:end]


@pytest.mark.parametrize("family", ["mistral", "deepseek_v3", "gpt_oss"])
def test_long_tool_output_is_prefilled_in_chunks_within_the_budget(models, family):
    """These have a window, a latent cache and sinks."""
    requests = make_requests(new_tokens=4)
    with policy_for(plan_for(models(family), budget=128, length=128)) as policy:
        later = next_turn(requests, policy.sample(requests, StopCriteria()), tool_output=range(10, 80))
        sampler_work = watch_sampler(policy)
        assert_trainer_agrees(policy, later, policy.sample(later, StopCriteria(), continues=True))
        [work] = sampler_work()
    assert (work.recomputed_tokens, work.chunk_passes) == (9 * 70, 5)
    assert len(work.burst_steps) == 4
