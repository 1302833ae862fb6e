"""Routers that are frozen, balanced or replayed, and what is logged of routing."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from nemo_rl_lite.errors import SettingsError
from tests.jobs import GRPO, MEGATRON, MOE_LAYOUTS, plan_for, stop_after
from tests.ranks import policy_for
from tests.tiny import load_hf, random_samples, weights_in
from tests.worker.probes import NLL, UNCLIPPED, assert_same_gradients, gradients, hf_gradients, hf_loss
from tests.worker.sampling import (
    as_samples,
    assert_trainer_agrees,
    logprobs_of,
    make_requests,
    next_turn,
    trainer_logprobs,
    watch_sampler,
)

REPLAY = {"policy.router_replay.enabled": True}
AUX_LOSS_COEFF = 0.3


def hf_router_logits(model, sample):
    """Returns [tokens, experts] for each MoE layer."""
    return model(torch.tensor(sample.tokens[None, :-1]), output_router_logits=True).router_logits


def scale_parameters(worker, name_part, factor):
    for name, parameter in worker.backend.model.named_parameters():
        if name_part in name:
            parameter.data.mul_(factor)


@cache
def hf_step_with_aux_loss(folder):
    """Returns the load-balancing loss, as a mean over the layers, and the gradients with it."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

    model = load_hf(folder)
    samples = random_samples()
    aux_loss = 0
    for sample in samples:
        for logits in hf_router_logits(model, sample):
            # Theirs counts each of a token's two choices in full, so an even load gives 2.
            aux_loss += load_balancing_loss_func((logits,), 4, 2) / 2 * len(logits)
    aux_loss /= sum(len(sample.tokens) - 1 for sample in samples)
    (AUX_LOSS_COEFF * aux_loss + hf_loss(model, samples)).backward()
    return aux_loss.item() / model.config.num_hidden_layers, hf_gradients(model)


def test_a_frozen_router_stays_through_a_resume_while_the_experts_train(job, models):
    job = replace(job, model=models("gpt_oss"))
    settings = GRPO | {f"{MEGATRON}.freeze_moe_router": True}
    stop_after(job, 1, settings, {"ep": 2})
    before = weights_in(models("gpt_oss"))
    after = weights_in(job.run(settings).folder / "hf")
    unchanged = {name for name in before if before[name].equal(after[name])}
    assert unchanged == {name for name in before if ".router." in name}


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "sp": True, "cp": 2, "recompute": True}, {"pp": 2, "ep": 2}], ids=str)
def test_the_load_balancing_loss_is_hugging_faces_for_each_sample_and_layer(models, layout):
    aux_loss, expected = hf_step_with_aux_loss(models("qwen3_moe"))
    settings = UNCLIPPED | {f"{MEGATRON}.moe_aux_loss_coeff": AUX_LOSS_COEFF}
    with policy_for(plan_for(models("qwen3_moe"), layout, settings, budget=64)) as policy:
        assert policy.train_step(random_samples(), NLL, 0).metrics["moe_aux_loss"] == pytest.approx(aux_loss, abs=1e-5)
        assert_same_gradients(gradients(policy), expected)


def test_the_load_is_hugging_faces_and_padding_goes_to_no_expert(models):
    def count_expert_inputs(worker):
        worker.expert_inputs = []
        experts = worker.backend.model.decoder.layers[1].mlp.experts
        experts.register_forward_hook(lambda module, inputs, output: worker.expert_inputs.append(len(inputs[0])))

    samples = random_samples()
    hf_model = load_hf(models("qwen3_moe"))
    loads = torch.zeros(3, 4)
    for sample in samples:
        for layer, logits in enumerate(hf_router_logits(hf_model, sample)):
            loads[layer] += logits.topk(2).indices.flatten().bincount(minlength=4)
    imbalance = (loads.amax(1) / loads.mean(1)).mean()
    with policy_for(plan_for(models("qwen3_moe"), divisor=64, ep=2)) as policy:
        assert policy.train_step(samples, NLL, 0).expert_imbalance == pytest.approx(imbalance)
        policy.workers.apply(count_expert_inputs)
        policy.logprobs(samples[:1])
        assert sum(policy.workers.apply(lambda worker: sum(worker.expert_inputs))) == 2 * (len(samples[0].tokens) - 1)


def test_a_router_that_has_moved_since_sampling_shows_as_mismatch(models):
    requests = make_requests()
    with policy_for(plan_for(models("qwen3_moe"), pp=2)) as policy:
        completions = policy.sample(requests)
        samples = [
            sample.with_values(sampler_routes=np.r_[np.zeros(sample.prompt_length), completion.routes])
            for sample, completion in zip(as_samples(requests, completions), completions, strict=True)
        ]
        policy.workers.apply(scale_parameters, "router", -1)
        assert policy.train_step(samples, NLL, 0).metrics["routing_mismatch"] > 0.8


@pytest.mark.parametrize("layout", [{}, MOE_LAYOUTS["pp*tp*ep"] | {"pp": 2}, {"cp": 2, "recompute": True}], ids=str)
def test_replay_keeps_the_samplers_experts_after_the_choice_has_moved(models, layout):
    """DeepSeek's bias moves the choice and no weight, so with replay it changes no log-prob."""
    settings = REPLAY | {"policy.generation.kv_cache_tokens": 128}  # so that the second turn finds some evicted
    requests = make_requests(group_size=2 * layout.get("cp", 1), new_tokens=5)  # each CP rank samples by itself
    with policy_for(plan_for(models("deepseek_v3"), layout, settings, length=80)) as policy:
        requests = next_turn(requests, policy.sample(requests), tool_output=(5, 6))
        sampler_work = watch_sampler(policy)
        completions = policy.sample(requests, continues=True)
        assert any(work.recomputed_tokens > 2 * len(requests) for work in sampler_work())
        policy.workers.apply(scale_parameters, "correction_bias", -10)
        samples = as_samples(requests, completions)
        replayed = [
            replace(sample, routing=completion.routing) for sample, completion in zip(samples, completions, strict=True)
        ]
        assert np.abs(trainer_logprobs(policy, replayed) - logprobs_of(completions)).max() < 1e-4
        assert np.abs(trainer_logprobs(policy, samples) - logprobs_of(completions)).max() > 1e-2


def test_with_replay_bfloat16_has_no_routing_mismatch_in_later_updates(job, models):
    job = replace(job, model=models("qwen3_moe"))
    settings = GRPO | {"precision": "bfloat16", "grpo.num_iterations": 2, "grpo.max_num_steps": 1, "kl": 0.1}
    assert job.named("without").run(settings).lines()[0]["train/routing_mismatch"] > 0
    assert job.run(settings, REPLAY).lines()[0]["train/routing_mismatch"] == 0


def test_a_rank_that_holds_only_padding_sends_a_token_where_the_permutation_needs_one(models):
    def as_with_transformer_engine(worker):
        from megatron.core.transformer.moe import token_dispatcher

        megatron_permute = token_dispatcher.permute

        def permute(*arguments, num_out_tokens, **options):
            assert num_out_tokens > 0
            return megatron_permute(*arguments, num_out_tokens=num_out_tokens, **options)

        token_dispatcher.permute = permute
        for layer in worker.backend.model.decoder.layers[1::2]:
            layer.mlp.router.always_sends_a_token = True

    samples = random_samples(lone=[5], groups=())
    requests = make_requests(prompt_lengths=[17], group_size=1, new_tokens=3)
    with policy_for(plan_for(models("qwen3_moe"), UNCLIPPED, ep=2)) as policy:
        policy.train_step(samples, NLL, 0)
        expected = gradients(policy)
        policy.workers.apply(as_with_transformer_engine)
        policy.train_step(samples, NLL, 0)
        torch.testing.assert_close(gradients(policy), expected)
        assert_trainer_agrees(policy, requests, policy.sample(requests))


@pytest.mark.parametrize("key", [f"{MEGATRON}.freeze_moe_router", f"{MEGATRON}.moe_aux_loss_coeff", *REPLAY])
def test_a_routers_setting_is_refused_without_experts(model, key):
    with pytest.raises(SettingsError, match=f"{key} = .*\n.*has no experts"):
        plan_for(model, {key: True})
