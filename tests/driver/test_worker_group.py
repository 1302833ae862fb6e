import pytest

from nemo_rl_lite.driver.worker_group import WorkerGroup
from nemo_rl_lite.errors import RunError, WorkerError, WorkerLost
from nemo_rl_lite.protocol.interfaces import TrainCalls


class Scripted(WorkerGroup):
    """Its ranks answer one at a time, in the given order. An error in that order is raised."""

    def __init__(self, size, order):
        super().__init__(size)
        self.order = iter(order)
        self.calls = {}

    def _send(self, rank, call):
        self.calls[rank] = call

    def _receive(self, ranks):
        rank = next(self.order)
        if isinstance(rank, Exception):
            raise rank
        assert rank in ranks
        return {rank: f"from {rank}" if self.calls[rank].wants_result else None}


def test_a_call_is_done_when_all_its_ranks_are_and_only_the_first_sends_a_result():
    workers = Scripted(4, order=[1, 3, 2, 0])
    slow = workers.submit([1, 0], TrainCalls.peak_flops)
    quick = workers.submit([2, 3], TrainCalls.peak_flops)
    assert [rank for rank, call in workers.calls.items() if call.wants_result] == [1, 2]
    assert workers.wait_any([slow, quick]) == [quick]
    assert not slow.is_done
    assert workers.wait_all([slow, quick]) == ["from 1", "from 2"]


@pytest.mark.parametrize(
    ("size", "method", "error", "stays_sound"),
    [
        (1, TrainCalls.peak_flops, WorkerError(), True),
        (1, TrainCalls.peak_flops, WorkerLost(), False),
        (2, TrainCalls.peak_flops, RunError(), False),
        (2, TrainCalls.is_saved, RunError(), True),
        (2, TrainCalls.is_saved, WorkerError(), False),
    ],
)
def test_workers_take_more_calls_only_after_an_error_that_leaves_them_in_step(size, method, error, stays_sound):
    workers = Scripted(size, order=[error])
    with pytest.raises(RunError):
        workers.call_all(method)
    assert workers.is_sound == stays_sound
