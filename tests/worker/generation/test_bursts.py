"""Sampling as a GPU does it: 16 decode steps per sync, in padded batches, through captured graphs."""

from dataclasses import replace

import numpy as np
import pytest

from nemo_rl_lite.protocol.types import StopCriteria
from tests.jobs import plan_for
from tests.ranks import policy_for
from tests.worker.generation.gpu_plan import BurstPlan, use_fake_graphs
from tests.worker.sampling import call_first, logprobs_of, make_requests, next_turn, tokens_of, watch_sampler

STOPS = StopCriteria(frozenset(range(0, 300, 23)))


def two_turns(policy, requests, stops):
    first = policy.sample(requests, stops)
    later = [replace(request, max_new_tokens=3) for request in next_turn(requests, first, tool_output=(5, 6))]
    return first + policy.sample(later, stops, continues=True)


def assert_same_samples(completions, expected):
    assert tokens_of(completions) == tokens_of(expected)
    np.testing.assert_allclose(logprobs_of(completions), logprobs_of(expected), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("mistral", {}), ("qwen2", {"pp": 2}), ("qwen3_moe", {"tp": 2, "sp": True, "ep": 2, "workers": 4})],
    ids=str,
)
def test_bursts_give_the_same_samples_with_stops_preemption_and_a_second_turn(models, family, layout):
    """The first two sequences outgrow the KV cache in their third burst, and the third stops inside its first."""
    requests = make_requests(prompt_lengths=(17, 1, 40), new_tokens=36)
    requests[3:] = [replace(request, max_new_tokens=3) for request in requests[3:]]
    with policy_for(plan_for(models(family))) as policy:
        first, second, third = tokens_of(policy.sample(requests[:3], StopCriteria()))
        stop_token = next(token for token in third[2:15] if token not in first + second)
        stops = StopCriteria(frozenset([stop_token]))
        expected = two_turns(policy, requests, stops)
    assert [completion.stopped for completion in expected[:3]] == [False, False, True]
    small_cache = plan_for(models(family), layout, {"policy.generation.kv_cache_tokens": 112}, length=64)
    with policy_for(BurstPlan(**vars(small_cache))) as policy:
        sampler_work = watch_sampler(policy)
        assert_same_samples(two_turns(policy, requests, stops), expected)
        work = sampler_work()[0]
    assert 16 in work.burst_steps
    assert work.preemptions > 0


def test_a_second_turn_reuses_the_kv_cache_of_a_burst_that_ran_past_its_stop(model, one_rank_policy):
    requests = make_requests(group_size=5, new_tokens=30)
    expected = two_turns(one_rank_policy, requests, STOPS)
    assert {completion.stopped for completion in expected[: len(requests)]} == {True, False}
    with policy_for(BurstPlan(**vars(plan_for(model)))) as policy:
        sampler_work = watch_sampler(policy)
        assert_same_samples(two_turns(policy, requests, STOPS), expected)
        [work] = sampler_work()
    assert work.burst_steps[0] == 16
    assert work.recomputed_tokens == 2 * len(requests)  # as many as the tool's tokens


def test_each_batch_size_is_captured_once_and_every_step_replays_its_graph(model, one_rank_policy):
    """The smaller graph is captured while sequences are running, whose KV cache its warm-up must leave alone."""
    requests = make_requests(group_size=4, new_tokens=20)
    expected = one_rank_policy.sample(requests, STOPS)
    with policy_for(BurstPlan(**vars(plan_for(model)))) as policy:
        policy.workers.apply(use_fake_graphs)
        sampler_work = watch_sampler(policy)
        for _ in range(2):
            assert_same_samples(policy.sample(requests, STOPS), expected)
        [use] = policy.workers.apply(lambda worker: worker.graph_use)
        [work] = sampler_work()
    assert use.captured == 2  # for 16 sequences, and for 8
    assert use.eager == use.captured  # the warm-ups
    assert use.replayed == sum(work.burst_steps) > 0


def test_under_pp_every_stage_works_in_every_tick_once_the_pipeline_is_full(model):
    def watch(worker):
        import torch.distributed as dist

        from nemo_rl_lite.worker.generation.decode import Decoder

        worker.events = []
        call_first(Decoder, "compute", lambda decoder: worker.events.append("compute"))
        call_first(dist, "batch_isend_irecv", lambda transfers: worker.events.append(len(transfers)))

    with policy_for(BurstPlan(**vars(plan_for(model, pp=2)))) as policy:
        policy.workers.apply(watch)
        policy.sample([replace(request, max_new_tokens=16) for request in make_requests()], StopCriteria())
        first, last = policy.workers.apply(lambda worker: worker.events)
    # A tick with two transfers is one in which this stage and the other have both computed.
    assert first == ["compute", 1, *["compute", 2] * 31, 1]
    assert last == [1, *["compute", 2] * 31, "compute", 1]
