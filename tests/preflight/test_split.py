"""The split of the workers between trainers and samplers."""

import json

import pytest

from nemo_rl_lite.errors import SettingsError
from nemo_rl_lite.planning.layout import Share
from tests.jobs import DTENSOR, GRPO, SFT, apart, lagging, plan_for
from tests.shapes import save_shape

NODES = "cluster.num_nodes"
ON_GPUS = {"device": "cuda", "dry_run": True, "workers": 8}


def only_issue(model, *settings):
    with pytest.raises(SettingsError) as raised:
        plan_for(model, *settings)
    [issue] = raised.value.mistakes
    return issue


def as_settings(fix):
    return {key: json.loads(value) for key, value in (override.split("=") for override in fix.split())}


@pytest.mark.parametrize(
    ("settings", "trainers", "samplers", "count"),
    [
        (apart(1) | {"tp": 2}, Share(1, 2), Share(1, 1), 1),
        (apart(4) | {"workers": 6, "sampler_tp": 2}, Share(1, 2), Share(1, 4), 2),
        (apart(1) | {NODES: 2, "workers": 3}, Share(2, 2), Share(2, 1), 2),
        (apart(None, 1) | {NODES: 3, "sampler_tp": 2}, Share(2, 2), Share(1, 2, first_node=2), 1),
        (apart(4, 2) | {NODES: 3, "workers": 4}, Share(1, 4), Share(2, 4, first_node=1), 8),
    ],
)
def test_the_samplers_are_taken_out_of_the_cluster_s_workers(model, settings, trainers, samplers, count):
    plan = plan_for(model, GRPO, settings, dry_run=True)
    assert (plan.trainer_share, plan.samplers.share, plan.samplers.count) == (trainers, samplers, count)
    assert plan.total_workers == plan.samplers.plan.total_workers == trainers.workers + samplers.workers
    assert not plan.kv_cache_tokens and not plan.samplers.plan.trains


@pytest.mark.parametrize(
    ("settings", "rule"),
    [
        (apart(None), "need a share of the cluster's 1 x 8"),
        (apart(None) | {NODES: 4}, "need a share of the cluster's 4 x 8"),
        (apart(8), "must leave some to train"),
        (apart(None, 3) | {NODES: 2}, "must leave some to train"),
        (apart(2, 1) | {NODES: 2}, "whole nodes, or else a part of every node"),
        (apart(3) | {"sampler_tp": 2}, "3 sampling workers"),
        (apart(3) | {"tp": 2}, "5 training workers"),
        (apart(1) | {"workers": 1}, "must leave some to train"),
        (apart(1) | {"workers": 2, "sampler_tp": 2}, "1 sampling workers"),
        (apart(None, 1), "must leave some to train"),
        (apart(3) | {"sampler_tp": 3}, "It must divide the model's"),
        (apart(2) | {"sampler_ep": 2}, "The model has no experts"),
    ],
)
def test_a_split_that_cannot_work_is_refused_with_one_that_does(model, settings, rule):
    issue = only_issue(model, GRPO, ON_GPUS, settings)
    assert rule in issue.rule and issue.key.startswith("policy.generation")
    if "sampler_tp" in settings and "divide" in rule:
        assert issue.fix == "policy.generation.tensor_parallel_size=2"
    else:
        assert plan_for(model, GRPO, ON_GPUS, settings, as_settings(issue.fix)).samplers


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (GRPO | lagging(1), "policy.generation.colocated.enabled"),
        (GRPO | {"sampler_tp": 2}, "policy.generation.tensor_parallel_size"),
        (GRPO | apart() | {"grpo.async_grpo.max_trajectory_age_steps": 2}, "grpo.async_grpo.max_trajectory_age_steps"),
        (GRPO | apart() | lagging(0, in_flight=True), "grpo.async_grpo.in_flight_weight_updates"),
        (GRPO | apart(2) | DTENSOR | {"sampler_pp": 2}, "policy.generation.pipeline_parallel_size"),
        (SFT | {"policy.generation.colocated.enabled": False}, "policy.generation.colocated.enabled"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(model, settings, key):
    assert only_issue(model, settings).key == key


@pytest.mark.parametrize(
    ("name", "settings", "rule"),
    [
        (
            "Qwen/Qwen3-235B-A22B",
            apart(None, 4) | {NODES: 20, "pp": 8, "ep": 16, "recompute": True},
            "A sampling worker",
        ),
        ("Qwen/Qwen3-8B", apart(7), "A worker needs about"),
        ("Qwen/Qwen3-30B-A3B", apart(None, 1) | {NODES: 2}, "A worker needs about"),
    ],
)
def test_a_pool_that_does_not_fit_is_told_what_would(tmp_path, name, settings, rule):
    model = save_shape(name, tmp_path)
    issue = only_issue(model, GRPO, ON_GPUS, settings)
    assert rule in issue.rule
    assert plan_for(model, GRPO, ON_GPUS, settings, as_settings(issue.fix)).samplers
