import numpy as np
import pytest

from nemo_rl_lite.planning.layout import pages_for
from nemo_rl_lite.protocol.types import Request
from nemo_rl_lite.worker.generation.scheduler import SPARE_PAGE, Scheduler


@pytest.mark.parametrize("seed", range(30))
def test_every_row_finishes_and_no_page_has_two_owners(seed):
    random = np.random.default_rng(seed)
    steps, pages = int(random.choice([1, 16])), int(random.integers(16, 60))
    prompts = [np.arange(length) for length in random.integers(1, 80, size=5)]
    scheduler = Scheduler(pages, int(random.integers(1, 12)), 14)
    rows = scheduler.add([Request(at % 5, prompts[at % 5], int(random.integers(1, 100)), at) for at in range(20)])
    while scheduler.schedule(steps) or scheduler.running:
        owners = [*rows, *{row.prompt for row in rows}]
        assert sorted([SPARE_PAGE, *scheduler.free_pages, *(page for one in owners for page in one.pages)]) == [
            *range(pages)
        ]
        for row in scheduler.running:
            assert len(row.prompt.pages) == pages_for(len(row.prompt.tokens))
            assert len(row.pages) >= pages_for(len(row.tokens) - 1 + steps)
            assert row.page_table[: len(row.prompt.pages) + len(row.pages)].tolist() == row.prompt.pages + row.pages
            count = min(steps, row.remaining)
            row.tokens += [0] * count
            row.logprobs += [0.0] * count
    assert not any(row.remaining for row in rows)


def test_a_waiting_row_takes_a_finished_one_s_place_and_its_prompt_is_not_computed_again():
    scheduler = Scheduler(100, 2, 14)
    first, second, third = scheduler.add([Request(0, np.arange(40), 9, seed) for seed in range(3)])
    assert len(scheduler.schedule(1)) == 1 and scheduler.running == [first, second]
    first.stopped = True
    assert scheduler.schedule(1) == [] and scheduler.running == [second, third]
