"""Whatever ends a run, the finished steps that could be saved are saved."""

import os
import signal
import time
from itertools import count
from types import SimpleNamespace

import pytest

from nemo_rl_lite.algorithms.sft import Sft
from nemo_rl_lite.driver import run as run_module
from nemo_rl_lite.driver.checkpoint_manager import read_state
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.driver.run_directory import RunDirectory
from nemo_rl_lite.driver.stop_requests import StopRequests
from nemo_rl_lite.driver.train_client import TrainClient
from nemo_rl_lite.errors import RunError, Saved, Stopped, WorkerError
from nemo_rl_lite.storage import checksums
from tests.data.fixtures import write_jsonl
from tests.jobs import FOUR_STEPS, GRPO, MEGATRON, REWARDS, SFT, assert_same_run, stop_after
from tests.ranks import forked


@pytest.fixture
def unbroken(baseline):
    return baseline(FOUR_STEPS)


def before_call(patch, owner, name, number, action):
    """Does `action(self)` just before that call of a method, counted from 1."""
    real = getattr(owner, name)
    calls = count(1)

    def method(self, *rest):
        if next(calls) == number:
            action(self)
        return real(self, *rest)

    patch.setattr(owner, name, method)


def fail(*_):
    raise RunError("It failed.")


def slow_checksums(worker):
    write_checksums = checksums.write_checksums

    def write_late(*arguments):
        time.sleep(1.5)
        return write_checksums(*arguments)

    checksums.write_checksums = write_late


def test_the_last_checkpoint_is_whole_before_the_export_begins(job, unbroken, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RunError, match="It failed"):
        before_call(patch, TrainClient, "start_saving", 1, lambda client: client.workers.apply(slow_checksums))
        patch.setattr(Policy, "export_hf", fail)
        job.run(FOUR_STEPS)
    assert job.checkpoints() == ["step_4"]
    assert_same_run(job.run(FOUR_STEPS), unbroken, tolerance=0)


def test_the_model_is_exported_even_if_the_last_checkpoint_cannot_be_written(job, unbroken, monkeypatch):
    def fill_the_disk(worker):
        checksums.write_checksums = lambda *_: open("/dev/full", "wb", buffering=0).write(b"0")  # noqa: SIM115

    before_call(monkeypatch, TrainClient, "start_saving", 1, lambda client: client.workers.apply(fill_the_disk))
    with pytest.raises(RunError, match=r"(?s)No space left.*but the model is in"):
        job.run(FOUR_STEPS, workers=2)
    assert_same_run(job, unbroken)


def test_a_failed_validation_costs_neither_its_step_nor_that_step_s_line(job, rows, monkeypatch, capsys):
    monkeypatch.setattr(Sft, "validate", fail)
    with pytest.raises(RunError, match="It failed"):
        job.run(FOUR_STEPS, {"data.validation.data_path": str(rows), "sft.val_period": 3}, workers=2)
    assert job.checkpoints() == ["step_3"] and len(job.lines()) == 3
    assert capsys.readouterr().out.endswith("The run is saved up to step 3.\n")


def test_a_lone_worker_that_raises_before_its_update_still_saves(job, unbroken, monkeypatch):
    def out_of_memory(worker):
        worker.backend.trainer.backward = fail

    with monkeypatch.context() as patch, pytest.raises(RunError, match="It failed"):
        before_call(patch, Policy, "train_step", 3, lambda policy: policy.workers.apply(out_of_memory))
        job.run(FOUR_STEPS)
    assert job.checkpoints() == ["step_2"]
    assert_same_run(job.run(FOUR_STEPS), unbroken, tolerance=0)


def test_weights_from_within_an_update_are_never_saved(job, monkeypatch, capsys):
    def fails_halfway(worker):
        worker.backend.optimizer.megatron.step_with_ready_grads = fail

    before_call(monkeypatch, Policy, "train_step", 2, lambda policy: policy.workers.apply(fails_halfway))
    with pytest.raises(RunError, match="It failed"):
        job.run(FOUR_STEPS)
    assert job.checkpoints() == [] and "Step 1 could not be saved" in capsys.readouterr().err


def test_weights_from_between_a_step_s_updates_are_never_saved(job, monkeypatch):
    before_call(monkeypatch, Policy, "train_step", 4, fail)
    with pytest.raises(RunError, match="It failed"):
        job.run(GRPO, {"grpo.num_iterations": 2})
    assert len(job.lines()) == 1 and not (job.folder / "checkpoints").exists()


def test_a_save_that_is_under_way_when_a_worker_raises_is_waited_for(job, monkeypatch):
    def raises(worker):
        worker.backend.trainer.backward = lambda *_: 1 / 0

    before_call(monkeypatch, TrainClient, "start_saving", 1, lambda client: client.workers.apply(slow_checksums))
    before_call(monkeypatch, Policy, "train_step", 3, lambda policy: policy.workers.apply(raises))
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        job.run(FOUR_STEPS, {"checkpointing.save_period": 2}, workers=2)
    assert job.checkpoints() == ["step_2"]


def test_a_terminal_that_closes_saves(job):
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    stop_after(job, 1, SFT, number=signal.SIGHUP)
    signal.signal(signal.SIGHUP, previous)
    assert job.checkpoints() == ["step_1"]


def test_a_ctrl_c_that_arrives_twice_at_once_counts_once(tmp_path):
    with StopRequests(tmp_path, None) as stop:
        os.kill(os.getpid(), signal.SIGINT)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.2)
        with pytest.raises(KeyboardInterrupt):
            os.kill(os.getpid(), signal.SIGINT)
    assert stop.reason() == "on SIGINT"


def test_dynamic_sampling_stops_when_the_data_does(job, tmp_path, capsys):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"q {n}", "level": n % 3 == 0} for n in range(20)])
    settings = GRPO | {"data.train.data_path": str(rows), "data.validation.data_path": str(rows)}
    settings |= {"env.rewards": [f"{REWARDS}:spread_by_level"], "grpo.use_dynamic_sampling": True}
    settings |= {"grpo.max_num_steps": None, f"{MEGATRON}.scheduler.lr_decay_style": "linear"}

    steps = len(job.run(settings).lines())
    assert RunDirectory(job.folder).is_finished and f"The data ran out in step {steps}." in capsys.readouterr().out
    assert steps < 7 and job.checkpoints() == [f"step_{steps}"] and "val/reward" in job.lines()[-1]
    assert batches_taken(job) == 7 and job.lines()[-1]["train/lr"] < 1e-2 * (1 - (steps - 1) / 7)
    job.run(settings)
    assert f"has finished its {steps} steps" in capsys.readouterr().out
    assert batches_taken(job.run(settings, {"grpo.max_num_epochs": 2})) == 14


def batches_taken(job):
    return read_state(job.folder / f"checkpoints/step_{len(job.lines())}")["progress"]["batches_taken"]


def test_the_budget_counts_from_the_job_s_start(job, monkeypatch):
    budget = FOUR_STEPS | {"checkpointing.checkpoint_must_save_by": "10:00"}
    with pytest.raises(Stopped, match="before any step"):
        run_module.run(job.plan(budget), forked, started=time.time() - 600)
    clock = iter([0, 600])  # before and after the data is prepared
    monkeypatch.setattr(run_module, "time", SimpleNamespace(time=lambda: next(clock)))
    with pytest.raises(Stopped, match="before any step"):
        job.run(budget)


def test_the_budget_leaves_time_for_a_validation(job, rows, monkeypatch):
    clock = iter(range(0, 10**6, 700))
    monkeypatch.setattr("nemo_rl_lite.driver.train_loop.time", SimpleNamespace(perf_counter=lambda: next(clock)))
    validating = {"data.validation.data_path": str(rows), "sft.val_at_start": True, "sft.val_period": 3}
    with pytest.raises(Saved, match=r"after step 2 .*checkpoint_must_save_by"):
        job.run(FOUR_STEPS, validating, {"checkpointing.checkpoint_must_save_by": "10:00"})


def test_the_budget_leaves_time_for_a_save(job):
    stop_after(job, 1, FOUR_STEPS)
    os.utime(job.folder / "checkpoints/step_1/checkpoint.json", (0, time.time() - 400))
    with pytest.raises(Saved, match=r"after step 2 .*checkpoint_must_save_by"):
        job.run(FOUR_STEPS, {"checkpointing.checkpoint_must_save_by": "10:00"})
