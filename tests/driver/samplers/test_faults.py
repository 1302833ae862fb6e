"""A sampler that dies is replaced."""

import os
from itertools import count

import pytest

from nemo_rl_lite.errors import RunError, WorkerError, WorkerLost
from nemo_rl_lite.protocol.interfaces import Meeting
from tests.driver.samplers.test_lag import FIXED, WAITING, waiting_job
from tests.jobs import GRPO, apart, assert_same_run, lagging, plan_for
from tests.ranks import Ranks
from tests.rollouts import playing


def die(worker):
    os._exit(1)


def die_in_the_third_bucket(worker, call):
    buckets = count(1)
    move = worker._transfer._move
    worker._transfer._move = lambda *arguments: die(worker) if next(buckets) == 3 else move(*arguments)
    return call.run(worker)


def raise_an_error(worker):
    raise ZeroDivisionError("the sampler's own")


def sabotage(monkeypatch, method, when, fault=lambda worker, call: die(worker)):
    """Runs `fault` in place of a call on a sampler, if `when` is true of that call's number and its arguments."""
    send = Ranks._send
    numbers = count(1)

    def faulty_send(ranks, rank, call):
        if call.method == method and when(next(numbers), *call.args):
            ranks._write(rank, fault, (call,))
        else:
            send(ranks, rank, call)

    monkeypatch.setattr(Ranks, "_send", faulty_send)


def total(job, name):
    return sum(line[name] for line in job.lines())


def test_the_only_sampler_dies_between_turns_and_its_episodes_go_on_on_a_new_one(job, baseline, monkeypatch, capsys):
    settings = playing("Echo", length=256)
    expected = baseline(settings)
    later_turns = count()
    sabotage(
        monkeypatch,
        "sample",
        lambda _, requests, *__: any(len(one.history) for one in requests) and not next(later_turns),
    )
    assert_same_run(job.run(settings, apart()), expected)
    assert total(job, "perf/sampler_restarts") == 1 and total(job, "perf/rerun_turns") > 0
    assert "A new sampler takes its place" in capsys.readouterr().err


def test_samplers_die_while_sampling_and_within_an_update_and_a_fixed_lag_gives_the_same_run(
    job, baseline, monkeypatch
):
    expected = baseline(FIXED)
    sabotage(monkeypatch, "sample", lambda number, *_: number == 3)
    third_updates = count()
    sabotage(
        monkeypatch,
        "receive_weights",
        lambda _, __, version: version == 3 and not next(third_updates),
        die_in_the_third_bucket,
    )
    assert_same_run(job.run(FIXED, apart(2), tp=2), expected)
    assert total(job, "perf/sampler_restarts") == 2


def test_a_fixed_lag_says_when_its_weights_are_lost_with_the_last_sampler(model, tmp_path, monkeypatch, capsys):
    job = waiting_job(model, tmp_path, steps_by_row=[0, 1])
    calls_after_step_1 = count()
    sabotage(monkeypatch, "sample", lambda *_: job.lines() and not next(calls_after_step_1))
    job.run(WAITING, apart(), lagging(1))
    assert "No sampler is left with the weights" in capsys.readouterr().err
    assert len(job.lines()) == 2


def test_a_sampler_that_keeps_dying_ends_the_run_with_its_steps_saved(job, monkeypatch):
    sabotage(monkeypatch, "receive_weights", lambda _, __, version: version == 1, die_in_the_third_bucket)
    with pytest.raises(WorkerLost, match="lost 3 times in one step"):
        job.run(GRPO, apart())
    assert job.checkpoints() == ["step_1"]


def test_a_sampler_s_exception_ends_the_run_at_once(job, monkeypatch, capsys):
    sabotage(monkeypatch, "sample", lambda number, *_: number == 2, lambda worker, _: raise_an_error(worker))
    with pytest.raises(WorkerError, match="the sampler's own"):
        job.run(GRPO, apart(), lagging(1, in_flight=True))
    assert "takes its place" not in capsys.readouterr().err


def test_a_sampler_whose_update_has_failed_refuses_to_sample(model, tmp_path):
    def fail_and_sample(worker):
        worker.sampler.version = 0
        assert worker.receive_weights(Meeting(f"file://{tmp_path}/nobody", size=2, first_rank=1), 1)
        worker.sample([], None, None, False)

    plan = plan_for(model, apart(), {"cluster.hang_timeout_seconds": 0.3}).samplers.plan
    with Ranks(plan, model) as sampler, pytest.raises(RunError, match="one whole version"):
        sampler.apply(fail_and_sample)
