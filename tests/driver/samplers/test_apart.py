"""Samplers on their own workers, with no lag. The oracle is the run in which the trainers sample."""

import numpy as np
import pytest

from nemo_rl_lite.protocol.losses import NegativeLogLikelihood
from tests.jobs import DTENSOR, GRPO, Job, apart, assert_same_run, plan_for
from tests.ranks import policy_for
from tests.rollouts import playing
from tests.tiny import MODELS, random_samples
from tests.worker.sampling import as_samples, assert_trainer_agrees, make_requests, next_turn

LORA = {"policy.lora.enabled": True}
OVERLAP = {"policy.megatron_cfg.distributed_data_parallel_config.overlap_param_gather": True}
exhaustive = pytest.mark.exhaustive


def test_tp_2_training_and_tp_1_sampling_give_the_colocated_run(job, baseline, capsys):
    job.run(GRPO, apart(2), tp=2, sp=True)
    assert_same_run(job, baseline(GRPO))
    shown = capsys.readouterr().out
    assert "Samplers 2 x cpu more, on 1 node(s) = 2 x (DP 1 x CP 1 x TP 1); no lag" in shown
    assert "They take turns" in shown
    for line in job.lines():
        assert 0 < line["perf/sampler_idle_share"] < 1 and 0 < line["perf/trainer_idle_share"] < 1
        assert 0 < line["time/weight_update"] < line["time/step"]


def test_experts_under_another_ep_give_the_colocated_run(models, rows, tmp_path):
    job = Job(models("qwen3_moe"), rows, tmp_path / "run")
    settings = GRPO | {"policy.router_replay.enabled": True}
    assert_same_run(job.run(settings, apart(2), ep=4, sampler_ep=2), job.named("colocated").run(settings))


def test_episodes_and_validation_give_the_colocated_run(job, rows):
    settings = playing("Echo", length=256) | {"grpo.max_num_steps": 2, "data.validation.data_path": str(rows)}
    settings |= {"grpo.val_period": 1, "grpo.max_val_samples": 3}
    assert_same_run(job.run(settings, apart(2)), job.named("colocated").run(settings))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", apart(4) | OVERLAP | {"workers": 6, "sampler_tp": 2, "sampler_pp": 2}),
        ("qwen2", apart(2) | LORA | {"pp": 2, "sampler_tp": 2}),
        ("qwen3", apart(2) | DTENSOR | {"workers": 5, "sampler_tp": 2}),
        ("llama", apart(1) | DTENSOR | LORA | {"dtensor_tp": 2, "policy.dtensor_cfg.span_attention": False}),
        *(pytest.param(name, apart(2) | {"pp": 2, "sampler_tp": 2}, marks=exhaustive) for name in MODELS),
        *(pytest.param(name, apart(1) | LORA | {"tp": 2, "sp": True}, marks=exhaustive) for name in MODELS),
        pytest.param("qwen2", apart(2) | {"pp": 2, "sampler_pp": 2}, marks=exhaustive),
        pytest.param("gpt_oss", apart(4) | LORA | {"ep": 2, "sampler_ep": 4, "sampler_tp": 2}, marks=exhaustive),
        pytest.param("qwen3_moe", apart(2) | DTENSOR | {"workers": 5, "sampler_tp": 2}, marks=exhaustive),
        pytest.param("qwen3_next", apart(1) | DTENSOR | {"workers": 3}, marks=exhaustive),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(key.rpartition(".")[2] for key in list(value)[4:]),
)
def test_samplers_follow_the_trainers_weights_in_any_two_layouts(models, family, settings):
    requests = make_requests(new_tokens=5)
    with policy_for(plan_for(models(family), settings)) as policy:
        before = policy.sample(requests)
        for _ in range(2):  # LoRA's first update moves only one of its matrices
            policy.train_step(random_samples(), NegativeLogLikelihood(), 1e-2)
        with pytest.raises(AssertionError):
            assert_trainer_agrees(policy, requests, before)
        requests = next_turn(requests, before, tool_output=(5, 6))
        assert_trainer_agrees(policy, requests, policy.sample(requests, continues=True))


def test_in_bfloat16_a_sampler_gets_the_master_weights_rounded_as_the_trainer_s_own_sampler_would(model):
    requests = make_requests(prompt_lengths=(9,), group_size=1, new_tokens=5)
    results = []
    for settings in ({}, apart()):
        with policy_for(plan_for(model, DTENSOR, settings, precision="bfloat16")) as policy:
            policy.train_step(random_samples(), NegativeLogLikelihood(), 1e-2)
            results.append(policy.sample(requests)[0].logprobs)
    np.testing.assert_array_equal(*results)


def test_loaded_weights_reach_the_samplers(model, tmp_path):
    requests = make_requests(new_tokens=5)
    with policy_for(plan_for(model, apart())) as policy:
        policy.save(tmp_path / "start")
        policy.train_step(as_samples(requests, policy.sample(requests)), NegativeLogLikelihood(), 1e-2)
        policy.sample(requests)
        policy.load(tmp_path / "start")
        assert_trainer_agrees(policy, requests, policy.sample(requests))
