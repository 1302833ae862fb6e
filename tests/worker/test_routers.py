"""Routers that are frozen, balanced or replayed, and LoRA on models with experts."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_rl_lite.cli import main
from nemo_rl_lite.errors import SettingsError
from tests.jobs import GRPO, MEGATRON, MOE_LAYOUTS, STEADY, assert_same_run, plan_for, stop_after
from tests.ranks import policy_for
from tests.tiny import hf_logprobs, load_hf, random_samples, weights_in
from tests.worker.generation.test_sampling import as_samples, assert_trainer_agrees, requests
from tests.worker.probes import NLL, gradients, hf_gradients
from tests.worker.test_lora import LORA

REPLAY, UNCLIPPED = {"policy.router_replay.enabled": True}, {"policy.max_grad_norm": None}


def test_a_frozen_router_stays_through_a_resume_while_the_experts_train(job, models):
    job, settings = replace(job, model=models("gpt_oss")), GRPO | {f"{MEGATRON}.freeze_moe_router": True}
    stop_after(job, 1, settings, {"ep": 2})
    before, after = weights_in(models("gpt_oss")), weights_in(job.run(settings).folder / "hf")
    unchanged = {name for name in before if before[name].equal(after[name])}
    assert unchanged == {name for name in before if ".router." in name}


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "sp": True, "cp": 2, "recompute": True}, {"pp": 2, "ep": 2}], ids=str)
def test_the_balancing_loss_is_hugging_face_s_for_each_sample_and_layer(models, layout):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

    samples, oracle = random_samples(), load_hf(models("qwen3_moe"))
    balance = 0
    for sample in samples:
        layers = oracle(torch.tensor(sample.tokens[None, :-1]), output_router_logits=True).router_logits
        # Theirs counts each of a token's two choices in full, so an even load gives 2.
        balance += sum(load_balancing_loss_func((logits,), 4, 2) / 2 * len(logits) for logits in layers)
    balance /= sum(len(sample.tokens) - 1 for sample in samples)
    (0.3 * balance - torch.cat([hf_logprobs(oracle, sample) for sample in samples]).mean()).backward()
    plan = plan_for(models("qwen3_moe"), layout, UNCLIPPED, {f"{MEGATRON}.moe_aux_loss_coeff": 0.3}, budget=64)
    with policy_for(plan) as policy:
        assert policy.train_step(samples, NLL, 0).metrics["moe_aux_loss"] == pytest.approx(balance.item() / 3, abs=1e-5)
        torch.testing.assert_close(gradients(policy), hf_gradients(oracle), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("layout", [{}, MOE_LAYOUTS["pp*tp*ep"] | {"pp": 2}, {"cp": 2, "recompute": True}], ids=str)
def test_replay_keeps_the_sampler_s_experts_after_the_choice_has_moved(models, layout):
    """DeepSeek's bias moves the choice and no weight, so with replay it changes no log-prob."""

    def turn_the_bias(worker):
        for name, parameter in worker.backend.model.named_parameters():
            if "correction_bias" in name:
                parameter.data.mul_(-10)

    settings = REPLAY | {"policy.generation.kv_cache_tokens": 128}  # so that rows are preempted
    with policy_for(plan_for(models("deepseek_v3"), layout, settings, length=80)) as policy:
        first = policy.sample(asked := requests(size=2, new_tokens=5))
        asked = [replace(one, history=(*got.tokens.tolist(), 5, 6)) for one, got in zip(asked, first, strict=True)]
        completions = policy.sample(asked, continues=True)
        policy.workers.apply(turn_the_bias)
        free = as_samples(asked, completions)
        replayed = [replace(sample, routing=got.routing) for sample, got in zip(free, completions, strict=True)]

        def error(samples):
            ours = policy.logprobs(samples, policy.sampling_distribution)
            return max(
                abs(x[one.mask] - got.logprobs).max() for x, one, got in zip(ours, samples, completions, strict=True)
            )

        assert error(replayed) < 1e-4 and error(free) > 1e-2


def test_with_replay_bfloat16_has_no_routing_mismatch_in_later_updates(job, models):
    job, settings = replace(job, model=models("qwen3_moe")), GRPO | {"precision": "bfloat16", "grpo.num_iterations": 2}
    settings |= {"grpo.max_num_steps": 1, "kl": 0.1}
    assert job.named("free").run(settings).lines()[0]["train/routing_mismatch"] > 0
    assert job.run(settings, REPLAY).lines()[0]["train/routing_mismatch"] == 0


def test_a_rank_that_holds_only_padding_sends_a_token_where_the_permutation_needs_one(models):
    def as_with_transformer_engine(worker):
        from megatron.core.transformer.moe import token_dispatcher

        plain = token_dispatcher.permute

        def permute(*arguments, num_out_tokens, **options):
            assert num_out_tokens > 0
            return plain(*arguments, num_out_tokens=num_out_tokens, **options)

        token_dispatcher.permute = permute
        for layer in worker.backend.model.decoder.layers[1::2]:
            layer.mlp.router.always_sends_a_token = True

    samples = random_samples(lone=[5], groups=())
    with policy_for(plan_for(models("qwen3_moe"), UNCLIPPED, ep=2)) as policy:
        policy.train_step(samples, NLL, 0)
        expected = gradients(policy)
        policy.workers.apply(as_with_transformer_engine)
        policy.train_step(samples, NLL, 0)
        torch.testing.assert_close(gradients(policy), expected)
        assert_trainer_agrees(policy, requests()[3:4], policy.sample(requests()[3:4]))


@pytest.mark.parametrize("key", [f"{MEGATRON}.freeze_moe_router", f"{MEGATRON}.moe_aux_loss_coeff", *REPLAY])
def test_a_router_s_setting_is_refused_without_experts(model, key):
    with pytest.raises(SettingsError, match=f"{key} = .*\n.*has no experts"):
        plan_for(model, {key: True})


@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3_moe", {"ep": 2}), ("deepseek_v3", {"tp": 2, "sp": True, "recompute": True}), ("gpt_oss", {"pp": 2})],
    ids=str,
)
def test_peft_gives_our_log_probs_and_gradient_with_adapters_on_experts(models, family, layout, tmp_path):
    from peft import PeftModel

    samples = random_samples()
    with policy_for(plan_for(models(family), LORA, STEADY, layout, UNCLIPPED)) as policy:
        policy.train_step(samples, NLL, 1e-2)
        policy.export_hf(tmp_path / "hf")
        assert_trainer_agrees(policy, requests(new_tokens=5), policy.sample(requests(new_tokens=5)))
        logprobs, reference = policy.logprobs(samples), policy.logprobs(samples, reference=True)
        policy.train_step(samples, NLL, 0)
        ours = gradients(policy)
    base, merged = load_hf(models(family)), load_hf(tmp_path / "hf")
    adapted = PeftModel.from_pretrained(load_hf(models(family)), tmp_path / "hf/adapter", is_trainable=True)
    for model, expected in ((base, reference), (adapted, logprobs), (merged, logprobs)):
        for sample, own in zip(samples, expected, strict=True):
            np.testing.assert_allclose(own[sample.mask], hf_logprobs(model, sample).detach(), atol=1e-4)
    changed = {name for name, one in merged.named_parameters() if not one.equal(base.get_parameter(name))}
    assert changed == {name for name, _ in base.named_parameters() if "_proj" in name and "bias" not in name}
    # peft stacks the experts' adapters in its own way, so side A's gradients are compared by their norm.
    (-torch.cat([hf_logprobs(adapted, sample) for sample in samples]).mean()).backward()
    theirs = {name: one.grad for name, one in adapted.named_parameters() if one.requires_grad}
    for part in (".experts.", "self_attn"):
        norms = [
            torch.nn.utils.get_total_norm([one for name, one in some.items() if part in name and "lora_A" in name])
            for some in (ours, theirs)
        ]
        torch.testing.assert_close(*norms, rtol=1e-4, atol=0)


def test_adapters_on_experts_resume_in_another_layout_and_their_checkpoint_exports(job, models, tmp_path):
    job, settings = replace(job, model=models("gpt_oss")), GRPO | LORA | {"lr": 1e-3}
    stop_after(job, 1, settings, {"tp": 2, "sp": True, "ep": 2})
    assert_same_run(job.run(settings), job.named("whole").run(settings))
    assert main(["export", str(job.folder / "checkpoints/step_2"), str(tmp_path / "out")]) == 0
    torch.testing.assert_close(weights_in(tmp_path / "out"), weights_in(job.folder / "hf"))
    assert json.loads((tmp_path / "out/adapter/adapter_config.json").read_text())["target_parameters"]
