import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from nemo_rl_lite.driver.samplers.dispatcher import Dispatcher
from nemo_rl_lite.protocol.types import Request
from tests.jobs import GRPO, apart, plan_for

PROMPT = np.zeros(8, int)


@pytest.fixture(scope="module")
def plan(model):
    return plan_for(model, GRPO, apart()).samplers.plan


def dispatcher_for(plan, samplers):
    dispatcher = Dispatcher(plan)
    for sampler in range(samplers):
        dispatcher.join(sampler)
    return dispatcher


def groups(first, count, size=4):
    return [Request(seed // size, PROMPT, 5, seed) for seed in range(first * size, (first + count) * size)]


def taken_seeds(dispatcher, sampler):
    return [request.seed for work in dispatcher.take(sampler) or () for request in work.requests]


@pytest.mark.parametrize(("count", "expected"), [(6, [8, 8, 8]), (4, [8, 8, 0]), (1, [2, 2, 0])])
def test_the_first_to_ask_takes_only_its_share_and_groups_stay_whole_where_they_can(plan, count, expected):
    dispatcher = dispatcher_for(plan, 3)
    dispatcher.add(groups(0, count))
    assert [len(taken_seeds(dispatcher, sampler)) for sampler in range(3)] == expected


def test_a_replica_takes_no_more_than_its_cache_holds_and_urgent_turns_go_first(plan):
    dispatcher = dispatcher_for(replace(plan, kv_cache_tokens=400), 1)
    dispatcher.add(groups(0, 1))
    dispatcher.finish(dict.fromkeys(taken_seeds(dispatcher, 0), 48))  # 50 tokens each, with its share of the prompt
    dispatcher.add(groups(1, 5))
    dispatcher.add(groups(9, 1), is_urgent=True)
    assert taken_seeds(dispatcher, 0) == [36, 37, 38, 39, 4, 5, 6, 7]


@pytest.mark.parametrize("seed", range(20))
def test_every_turn_is_finished_once_whichever_samplers_are_lost_and_nothing_is_left(plan, seed):
    chooser = random.Random(seed)
    dispatcher = dispatcher_for(replace(plan, kv_cache_tokens=chooser.choice([30, 3000])), 3)
    turns_left = {request.seed: chooser.randint(1, 3) for request in groups(0, 6)}
    expected = dict(turns_left)
    to_ask = groups(0, 6)
    held = {sampler: {} for sampler in range(3)}
    cached = {sampler: set() for sampler in range(3)}
    finished = Counter()
    for _ in range(10_000):
        sampler = chooser.randrange(3)
        event = chooser.random()
        if event < 0.3:
            count = chooser.randint(0, 5)
            dispatcher.add(to_ask[:count])
            del to_ask[:count]
        elif event < 0.33:
            assert dispatcher.leave(sampler) >= len(held[sampler])
            held[sampler].clear()
            cached[sampler].clear()
            dispatcher.join(sampler)
        else:
            for work in dispatcher.take(sampler) or ():
                cached[sampler] -= set(work.ended)
                for request in work.requests:
                    assert not any(request.seed in seeds for other, seeds in cached.items() if other != sampler)
                    cached[sampler].add(request.seed)
                    held[sampler][request.seed] = request
            done = [held[sampler].pop(one) for one in list(held[sampler]) if chooser.random() < 0.4]
            dispatcher.finish({request.seed: 5 for request in done})
            for request in done:
                finished[request.seed] += 1
                turns_left[request.seed] -= 1
                if turns_left[request.seed]:
                    to_ask.append(replace(request, history=(1, 2)))
                else:
                    dispatcher.end([request.seed])
        if not any(turns_left.values()):
            break
    assert finished == expected
    assert not (
        dispatcher.turns or dispatcher._replica_of_seed or dispatcher._replica_of_group or dispatcher._open_episodes
    )
