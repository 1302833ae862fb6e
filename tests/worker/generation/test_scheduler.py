"""The scheduler alone, with no model."""

import numpy as np
import pytest

from nemo_rl_lite.planning.layout import pages_for
from nemo_rl_lite.protocol.types import Request
from nemo_rl_lite.worker.generation.scheduler import SPARE_PAGE, Scheduler


def decode(sequence, steps):
    count = min(steps, sequence.remaining)
    sequence.tokens += [0] * count
    sequence.logprobs += [0.0] * count


@pytest.mark.parametrize("seed", range(30))
def test_every_sequence_finishes_and_no_page_or_state_has_two_owners(seed):
    random = np.random.default_rng(seed)
    steps = int(random.choice([1, 16]))
    pages = int(random.integers(16, 60))
    prompts = [np.arange(length) for length in random.integers(1, 80, size=5)]
    states = int(random.integers(2, 12)) if seed % 2 else 0
    scheduler = Scheduler(pages, max_sequences=int(random.integers(1, 12)), table_width=14, state_slots=states)
    requests = [Request(index % 5, prompts[index % 5], int(random.integers(1, 100)), index) for index in range(20)]
    sequences = scheduler.add(requests)
    owners = [*sequences, *{sequence.prompt for sequence in sequences}]
    while scheduler.schedule(steps) or scheduler.running:
        owned = [page for owner in owners for page in owner.pages]
        assert sorted([SPARE_PAGE, *scheduler.free_pages, *owned]) == list(range(pages))
        slots = [owner.state_slot for owner in owners if owner.pages and states]
        assert sorted(scheduler.free_slots + slots) == list(range(states))
        for sequence in scheduler.running:
            assert len(sequence.prompt.pages) == pages_for(len(sequence.prompt.tokens))
            assert len(sequence.pages) >= pages_for(len(sequence.tokens) - 1 + steps)
            all_pages = sequence.prompt.pages + sequence.pages
            assert sequence.page_table[: len(all_pages)].tolist() == all_pages
            decode(sequence, steps)
    assert not any(sequence.remaining for sequence in sequences)


def test_a_waiting_sequence_takes_a_finished_ones_place_and_its_prompt_is_not_prefilled_again():
    scheduler = Scheduler(pages=100, max_sequences=2, table_width=14)
    first, second, third = scheduler.add([Request(0, np.arange(40), 9, seed) for seed in range(3)])
    assert len(scheduler.schedule(1)) == 1
    assert scheduler.running == [first, second]
    first.stopped = True
    assert scheduler.schedule(1) == []
    assert scheduler.running == [second, third]


def test_an_ended_sample_s_pages_go_first_and_a_later_turn_goes_ahead_of_new_requests():
    scheduler = Scheduler(pages=5, max_sequences=2, table_width=14)
    paused, ended = scheduler.add([Request(seed, np.arange(1), 1, seed) for seed in range(2)])
    scheduler.schedule(1)
    for sequence in (paused, ended):
        decode(sequence, 1)
    scheduler.drop([1])
    assert (len(paused.pages), len(ended.pages), len(scheduler.free_pages)) == (1, 0, 3)
    scheduler.add([Request(2, np.arange(60), 1, seed=2)])
    scheduler.add([Request(0, np.arange(1), 1, seed=0, history=[0, 7])])
    scheduler.schedule(1)
    assert scheduler.running == [paused]


def test_a_scheduler_that_never_starts_afresh_forgets_the_prompts_that_it_has_evicted():
    scheduler = Scheduler(pages=12, max_sequences=4, table_width=4)
    for group in range(100):
        [sequence] = scheduler.add([Request(group, np.arange(20), 1, seed=group)])
        scheduler.schedule(1)
        sequence.stopped = True
        scheduler.drop([group])
    assert 0 < len(scheduler._prompts) <= 6
