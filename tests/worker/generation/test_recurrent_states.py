"""Sampling with recurrent layers, as a GPU does it, against the trainer and against one step at a time."""

from dataclasses import replace

import pytest

from nemo_rl_lite.protocol.types import StopCriteria
from tests.jobs import plan_for
from tests.ranks import policy_for
from tests.worker.generation.gpu_plan import BurstPlan, use_fake_graphs
from tests.worker.probes import NLL
from tests.worker.sampling import as_samples, assert_trainer_agrees, make_requests, next_turn, tokens_of, watch_sampler

STOPS = StopCriteria(frozenset(range(0, 300, 37)))
STATES = "policy.generation.recurrent_states"


def two_turns(policy, requests, stops):
    """Returns the requests and completions of both."""
    first = policy.sample(requests, stops)
    later = [replace(request, max_new_tokens=3) for request in next_turn(requests, first, tool_output=(5, 6))]
    return [(requests, first), (later, policy.sample(later, stops, continues=True))]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("nemotron_h", {}),
        ("nemotron_moe", {"ep": 2}),
        ("qwen3_5", {"tp": 2}),
        ("qwen3_5_moe", {}),
        ("qwen3_next", {}),
        pytest.param("nemotron_h", {"pp": 3}, marks=pytest.mark.exhaustive),
        pytest.param("qwen3_5_moe", {"tp": 2, "sp": True, "ep": 2}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_the_trainer_agrees_with_bursts_early_stops_a_second_turn_and_preemption(models, family, layout):
    """The first two sequences outgrow the KV cache in their fourth burst, and the third stops inside its first."""
    requests = make_requests(prompt_lengths=(17, 1, 40), new_tokens=52)
    requests[3:] = [replace(request, max_new_tokens=3) for request in requests[3:]]
    plan = plan_for(models(family), layout, {"policy.generation.kv_cache_tokens": 128}, length=80)
    with policy_for(BurstPlan(**vars(plan))) as policy:
        first, second, third = tokens_of(policy.sample(requests[:3], StopCriteria()))
        stop_token = next(token for token in third[2:15] if token not in first + second)
        sampler_work = watch_sampler(policy)
        turns = two_turns(policy, requests, StopCriteria(frozenset([stop_token])))
        works = sampler_work()
        for turn in turns:
            assert_trainer_agrees(policy, *turn)
    assert [completion.stopped for completion in turns[0][1][:3]] == [False, False, True]
    assert 16 in works[0].burst_steps
    assert sum(work.preemptions for work in works) > 0


@pytest.mark.parametrize(("family", "layout"), [("qwen3_5", {}), ("nemotron_h", {"pp": 3})], ids=str)
def test_in_a_graph_a_sequence_that_has_ended_keeps_its_state_for_the_next_turn(models, family, layout):
    """Of the three stages, one has no attention and one no recurrent layer."""
    requests = make_requests(group_size=5, new_tokens=30)
    with policy_for(BurstPlan(**vars(plan_for(models(family), layout)))) as policy:
        policy.workers.apply(use_fake_graphs)
        sampler_work = watch_sampler(policy)
        (_, first), second_turn = two_turns(policy, requests, STOPS)
        work = sampler_work()[0]
        assert_trainer_agrees(policy, *second_turn)
    assert {completion.stopped for completion in first} == {True, False}
    assert work.recomputed_tokens == 2 * len(requests)  # as many as the tool's tokens


def test_a_state_that_ran_past_a_stop_string_is_built_again(models):
    requests = make_requests(new_tokens=30)
    with policy_for(BurstPlan(**vars(plan_for(models("qwen3_5"))))) as policy:
        sampler_work = watch_sampler(policy)
        stops = StopCriteria(strings=tuple("aeiou"), decoder=policy.tokenizer.backend)
        _, second_turn = two_turns(policy, requests, stops)
        [work] = sampler_work()
        assert_trainer_agrees(policy, *second_turn)
    assert work.recomputed_tokens > 2 * len(requests)


def test_with_the_fewest_states_one_sequence_runs_at_a_time_and_gives_the_same_samples(models):
    def tokens(settings):
        with policy_for(plan_for(models("nemotron_h"), settings)) as policy:
            turns = two_turns(policy, make_requests(new_tokens=6), STOPS)
        return [completion.tokens.tolist() for _, completions in turns for completion in completions]

    assert tokens({STATES: 2}) == tokens({})


@pytest.mark.parametrize("family", ["nemotron_h", "qwen3_5"])
def test_a_group_of_16_costs_one_prompt_in_sampling_and_in_training(models, family):
    def count_tokens(worker):
        from nemo_rl_lite.worker.megatron.recurrent import RecurrentMixer

        worker.computed = []
        mixer = next(module for module in worker.backend.model.modules() if isinstance(module, RecurrentMixer))
        mixer.register_forward_pre_hook(lambda _, inputs: worker.computed.append(len(inputs[0])))

    def computed():
        [tokens] = policy.workers.apply(lambda worker: sum(worker.computed))
        return tokens

    requests = make_requests(prompt_lengths=(1000,), group_size=16, new_tokens=4)
    with policy_for(plan_for(models(family), length=1024, budget=2048)) as policy:
        policy.workers.apply(count_tokens)
        completions = policy.sample(requests, StopCriteria())
        in_sampling = computed()
        policy.train_step(as_samples(requests, completions), NLL, 0)
        in_training = computed() - in_sampling
    assert 1000 < in_sampling < 1000 + 16 * 4 + 16
    assert 1000 < in_training < 1000 + 16 * 4 + 16
