"""Replicas take requests as they become free, and that changes no sample."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from nemo_rl_lite.driver.generation_client import GenerationClient
from nemo_rl_lite.driver.worker_group import WorkerGroup
from nemo_rl_lite.protocol.types import Completion, Request, SamplingParams, StopCriteria
from tests.jobs import GRPO, plan_for
from tests.ranks import policy_for

KV_CACHE = "policy.generation.kv_cache_tokens"


class TimedReplicas(WorkerGroup):
    """One rank for each replica, on a clock of its own. A request takes one tick for each token that it asks for."""

    def __init__(self, tick_seconds):
        super().__init__(len(tick_seconds))
        self.tick_seconds = tick_seconds
        self.now = 0
        self.remaining = [{} for _ in tick_seconds]
        self.answers = {}
        self.replica_of = {}
        self.most_held = 0

    def _send(self, rank, call):
        requests, _, _, continues, pause, _ = call.args
        remaining = self.remaining[rank]
        assert continues or not remaining, "It would drop unfinished requests."
        for request in requests:
            assert self.replica_of.setdefault(request.seed, rank) == rank
            remaining[request.seed] = request.max_new_tokens
        self.most_held = max(self.most_held, len(remaining))
        ended = {}
        ticks = 0
        while remaining and not (ticks and pause.is_due(ticks, len(remaining))):
            ticks += 1
            for seed in list(remaining):
                remaining[seed] -= 1
                if not remaining[seed]:
                    del remaining[seed]
                    ended[seed] = Completion(np.array([seed]), np.zeros(1), True)
        self.answers[rank] = (self.now + ticks * self.tick_seconds[rank], ended)

    def _receive(self, ranks):
        rank = min(ranks, key=lambda rank: self.answers[rank][0])
        self.now, ended = self.answers.pop(rank)
        return {rank: ended}


def requests_for(lengths, group_size, prompt_length=30):
    prompts = np.random.default_rng(0).integers(2, 200, size=(len(lengths), prompt_length))
    return [
        Request(seed // group_size, prompts[seed // group_size], int(length), seed)
        for seed, length in enumerate(lengths)
    ]


def sample_on(replicas, plan, requests):
    client = GenerationClient(plan, replicas)
    completions = client.sample(requests, SamplingParams(100), StopCriteria(), continues=False)
    assert [completion.tokens[0] for completion in completions] == [request.seed for request in requests]
    return client


@pytest.mark.parametrize("seed", range(20))
def test_every_request_is_sampled_once_and_a_later_turn_goes_to_the_same_replica(model, seed):
    random = np.random.default_rng(seed)
    count = int(random.integers(2, 5))
    group_size = int(random.integers(1, 9))
    plan = replace(plan_for(model, GRPO, workers=count), kv_cache_tokens=int(random.integers(1, 200)))
    requests = requests_for(random.integers(1, 40, size=group_size * random.integers(1, 30)), group_size)
    replicas = TimedReplicas(random.integers(1, 5, size=count).tolist())

    client = sample_on(replicas, plan, requests)
    assert not any(replicas.remaining)
    later = requests[::3]
    assert len(client.sample(later, SamplingParams(100), StopCriteria(), continues=True)) == len(later)


def test_a_slow_replica_takes_fewer_whole_groups_and_the_step_ends_sooner(model):
    requests = requests_for([10] * 256, group_size=4, prompt_length=40)
    plan = replace(plan_for(model, GRPO, workers=2), kv_cache_tokens=160)  # holds 16 sequences
    replicas = TimedReplicas([1, 3])
    sample_on(replicas, plan, requests)

    assert replicas.most_held == 16
    assert Counter(replicas.replica_of.values()) == pytest.approx({0: 192, 1: 64}, abs=8)
    assert len({(seed // 4, replica) for seed, replica in replicas.replica_of.items()}) == 64
    with_fixed_shares = 128 // 16 * 10 * 3
    assert replicas.now < 0.7 * with_fixed_shares


def test_without_balancing_each_replica_gets_a_fixed_share(model):
    plan = plan_for(model, GRPO, {"policy.generation.balance_replicas": False}, workers=2)
    replicas = TimedReplicas([1, 3])
    sample_on(replicas, replace(plan, kv_cache_tokens=160), requests_for([10] * 256, group_size=4))
    assert replicas.replica_of == {seed: seed // 128 for seed in range(256)}


def test_real_replicas_that_are_refilled_sample_what_one_rank_does(model, monkeypatch):
    requests = requests_for(np.random.default_rng(1).integers(1, 20, size=48), group_size=2, prompt_length=40)
    with policy_for(plan_for(model, GRPO, length=64)) as policy:
        expected = policy.sample(requests)
    with policy_for(plan_for(model, GRPO, {KV_CACHE: 128}, length=64, workers=2)) as policy:
        calls = []
        send = policy.workers._send
        monkeypatch.setattr(policy.workers, "_send", lambda rank, call: (calls.append(call), send(rank, call)))
        completions = policy.sample(requests)

    assert len(calls) > 6
    for ours, theirs in zip(completions, expected, strict=True):
        assert ours.tokens.tolist() == theirs.tokens.tolist()
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-5)
