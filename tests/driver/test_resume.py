"""Whatever stops a run, the same command carries on as if nothing had happened."""

import json
import os
import resource
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorProperties

from nemo_rl_lite.cli import main
from nemo_rl_lite.data.cache.store import digest
from nemo_rl_lite.data.prepare import prepare
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.driver.run_directory import RunDirectory
from nemo_rl_lite.driver.train_client import TrainClient
from nemo_rl_lite.errors import RunError, Saved, UserError, WorkerError
from nemo_rl_lite.storage import checksums
from tests.data.fixtures import text_of
from tests.jobs import (
    EVERY_STEP,
    FOUR_STEPS,
    GRPO,
    MEGATRON,
    ROOT,
    SFT,
    Job,
    assert_same_run,
    finished,
    plan_for,
    stop_after,
)
from tests.ranks import Ranks, policy_for
from tests.tiny import save_rows, weights_in

SCHEDULE = {f"{MEGATRON}.scheduler.lr_decay_style": "cosine", f"{MEGATRON}.scheduler.lr_warmup_iters": 2}
# Ten rows are an epoch of 3 SFT steps, or of 4 GRPO steps.
RUNS = {
    "sft": SFT | SCHEDULE | {"sft.max_num_steps": 6},
    "grpo": GRPO | SCHEDULE | {"grpo.max_num_steps": 6, "kl": 0.1},
}
each_algorithm = pytest.mark.parametrize("name", RUNS)


@each_algorithm
@pytest.mark.parametrize(("step", "number"), [(2, signal.SIGINT), (3, signal.SIGTERM), (4, signal.SIGUSR1)])
def test_a_resumed_run_is_the_unbroken_one_to_the_bit(job, baseline, name, step, number):
    stop_after(job, step, RUNS[name], number=number)
    assert job.checkpoints() == [f"step_{step}"]
    assert_same_run(job.run(RUNS[name]), baseline(RUNS[name]), tolerance=0)


@each_algorithm
def test_each_resume_may_have_another_layout(job, baseline, name):
    stop_after(job, 2, RUNS[name], {"tp": 2, "sp": True, "workers": 4})
    stop_after(job, 3, RUNS[name], {"cp": 3, "recompute": True})
    stop_after(job, 5, RUNS[name], {"tp": 4})
    assert_same_run(job.run(RUNS[name]), baseline(RUNS[name]))


def test_bfloat16_resumes_from_its_master_weights(job):
    run = RUNS["sft"] | {"precision": "bfloat16", "lr": 1e-4}
    stop_after(job, 3, run)
    assert_same_run(job.run(run), job.named("whole").run(run), tolerance=0)


@each_algorithm
def test_another_run_is_refused_with_what_changed(job, name, models, tmp_path):
    stop_after(job, 2, RUNS[name])
    before = job.lines()
    for change, named in [
        ({"data.train.data_path": str(save_rows(tmp_path / "other.jsonl", 9))}, "the training rows"),
        ({"policy.model_name": str(models("llama"))}, "the model"),
        ({"lr": 0.5}, "optimizer.lr was 0.01, and is now 0.5"),
    ]:
        with pytest.raises(UserError, match=named):
            job.run(RUNS[name], change)
    assert job.lines() == before and job.checkpoints() == ["step_2"]


@each_algorithm
def test_a_kill_during_a_save_leaves_the_old_checkpoint(job, baseline, name, monkeypatch):
    run = RUNS[name] | EVERY_STEP | {"checkpointing.keep_top_k": 1}
    real = TrainClient.start_saving

    def die_before_the_checksums(worker):
        checksums.write_checksums = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

    def start_saving(client, tmp_dir, final_dir):
        if final_dir.name == "step_3":
            client.workers.apply(die_before_the_checksums)
        real(client, tmp_dir, final_dir)

    with monkeypatch.context() as patch, pytest.raises(WorkerError):
        patch.setattr(TrainClient, "start_saving", start_saving)
        job.run(run)
    assert job.checkpoints() == ["step_2"]
    assert_same_run(job.run(run), baseline(RUNS[name]), tolerance=0)
    assert job.checkpoints() == ["step_6"]


def test_a_finished_run_says_so_and_may_be_given_more_steps(job, baseline, capsys):
    before = job.copied_from(baseline(SFT)).lines()
    assert main(job.arguments(SFT)) == 0 and "has finished its 2 steps" in capsys.readouterr().out
    assert job.lines() == before
    assert_same_run(job.run(FOUR_STEPS), baseline(FOUR_STEPS), tolerance=0)


def test_two_jobs_on_one_folder_are_refused(job):
    with RunDirectory(str(job.folder)).locked():
        assert "Another job is running" in finished(job.command(SFT), status=2).stderr


def test_the_best_and_the_newest_are_kept(job):
    ranked = {"checkpointing.metric_name": "train/loss", "checkpointing.higher_is_better": True}
    job.run(RUNS["sft"], EVERY_STEP, ranked)
    best = sorted(job.lines(), key=lambda line: -line["train/loss"])[:2]
    assert job.checkpoints() == sorted({"step_6", *(f"step_{line['step']}" for line in best)}) != ["step_5", "step_6"]


def test_a_wall_clock_budget_saves_and_exits(job, monkeypatch):
    monkeypatch.setattr(
        "nemo_rl_lite.driver.stop_requests.time", SimpleNamespace(monotonic=lambda: 1000 * len(job.lines()))
    )
    with pytest.raises(Saved, match="checkpoint_must_save_by"):
        job.run(RUNS["sft"], {"checkpointing.checkpoint_must_save_by": "0:45:00"})
    assert job.checkpoints() == ["step_3"]


def test_a_damaged_checkpoint_is_named_and_an_older_one_is_used(job, baseline, capsys):
    stop_after(job, 3, RUNS["sft"], EVERY_STEP)
    file = next((job.folder / "checkpoints/step_3").glob("*.distcp"))
    with file.open("r+b") as stream:
        stream.seek(5000)
        stream.write(b"flipped")
    assert_same_run(job.run(RUNS["sft"]), baseline(RUNS["sft"]), tolerance=0)
    assert f"{file} is damaged" in capsys.readouterr().err


def test_the_ranks_share_the_checksums_of_a_resume_and_the_driver_reads_no_shard(job, monkeypatch):
    stop_after(job, 1, SFT, {"workers": 2})
    by_driver = []
    by_ranks = []
    of_file = checksums.of_file
    send = Ranks._send

    def record_read(file):
        by_driver.append(file.suffix)
        return of_file(file)

    def record_call(ranks, rank, call):
        if call.method == "checksums":
            [files] = call.args
            by_ranks.append([file.name for file in files])
        send(ranks, rank, call)

    monkeypatch.setattr(checksums, "of_file", record_read)
    monkeypatch.setattr(Ranks, "_send", record_call)
    job.run(SFT, workers=2)
    assert by_driver and ".distcp" not in by_driver
    assert sorted(by_ranks) == [["__0_0.distcp"], ["__1_0.distcp"]]


def test_a_write_that_fails_names_its_file_and_loses_nothing_older(job, monkeypatch):
    real = TrainClient.start_saving

    def start_saving(client, tmp_dir, final_dir):
        if final_dir.name == "step_2":
            client.workers.apply(lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16)))
        real(client, tmp_dir, final_dir)

    monkeypatch.setattr(TrainClient, "start_saving", start_saving)
    with pytest.raises(RunError, match=r"^Could not write .*step_2.*distcp"):
        job.run(RUNS["sft"], EVERY_STEP, {"checkpointing.keep_top_k": 1})
    assert job.checkpoints() == ["step_1"]


def test_gradients_that_stay_not_finite_are_counted_and_end_the_run(job, monkeypatch):
    real = Policy.train_step
    monkeypatch.setattr(
        Policy, "train_step", lambda self, rows, _, rate: real(self, rows, lambda x, _: (x / 0, {}), rate)
    )
    with pytest.raises(RunError, match="not finite in the last 3 steps"):
        job.run(RUNS["sft"])
    assert [line["train/skipped_updates"] for line in job.lines()] == [1, 1, 1]


def test_any_checkpoint_exports_with_its_tokenizer_and_stop_tokens(job, tmp_path):
    job.run(SFT, tp=2, cp=2)
    assert main(["export", str(job.folder / "checkpoints/step_2"), str(tmp_path / "out")]) == 0
    torch.testing.assert_close(weights_in(tmp_path / "out"), weights_in(job.folder / "hf"), atol=0, rtol=0)
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json", "config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (job.folder / "hf" / name).read_bytes()
    assert main(["export", str(job.folder / "checkpoints/step_2"), str(tmp_path / "out")]) == 2


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """Two steps under TP 2, as the first release stored them. Never write these files anew."""
    stored = shutil.copytree(ROOT / "tests/formats/1", tmp_path / "stored")
    job = Job(stored / "model", stored / "rows.jsonl", stored / "run")
    settings = FOUR_STEPS
    assert json.loads((job.folder / "checkpoints/step_2/checkpoint.json").read_text())["format"] == 1
    before = job.lines()
    # That release took this model's tokenizer as transformers rebuilds it, and the run keeps to that at every resume.
    job.run(settings | {"sft.max_num_steps": 3})
    assert_same_run(job.run(settings), job.named("whole").run(settings, {"policy.tokenizer.rebuild": True}))
    assert job.lines()[:2] == before


@pytest.fixture
def with_history(tmp_path):
    """A run and a cache of the first release, which left out these rows' earlier turns."""
    stored = shutil.copytree(ROOT / "tests/formats/1", tmp_path / "stored")
    return Job(stored / "model", stored / "history/rows.jsonl", stored / "history/run")


def test_a_run_of_format_1_whose_tokens_change_says_why_and_exports_or_goes_on(with_history, tmp_path):
    job = with_history
    before = job.lines()
    settings = {"algorithm": "sft", "policy.train_global_batch_size": 4, "sft.max_num_steps": 2}
    with pytest.raises(UserError, match=r"(?s)'history' gives the earlier turns.*resume_with_new_tokens=true.*export"):
        job.run(settings)
    assert main(["export", str(job.folder / "checkpoints/step_1"), str(tmp_path / "out")]) == 0
    job.run(settings, {"data.resume_with_new_tokens": True})
    job.run(settings | {"sft.max_num_steps": 3})
    first, second, _ = job.lines()
    assert [first] == before and second["train/tokens"] > first["train/tokens"]


def test_a_run_of_format_1_resumes_if_told_to_leave_out_the_same_column(with_history):
    settings = {"algorithm": "sft", "policy.train_global_batch_size": 4, "sft.max_num_steps": 2}
    assert [line["step"] for line in with_history.run(settings, {"data.leave_out": ["history"]}).lines()] == [1, 2]


def test_a_cache_of_format_1_is_rebuilt_and_is_opened_only_if_it_cannot_be(with_history):
    job = with_history
    folder = job.rows.parent / "cache"
    [tokenizer] = [file.parent for file in folder.glob("v1/*/*.jinja")]
    [rows] = [file.parent for file in folder.glob("v1/*/tokens.bin")]
    # Its pointers are named by absolute paths, and so are made here, as that release made them.
    recipe = json.loads((tokenizer / "facts.json").read_text())["identity"], ("sft", 128, False), None, None, None
    for name, entry in [(([job.model] * 2, None, {}), tokenizer), ((recipe, job.rows, None, "train"), rows)]:
        (folder / f"v1/{digest(name)}.pointer").write_text(entry.name)
    plan = job.plan(SFT, {"data.cache_dir": str(folder), "data.fast_cache_load": True})
    moved = job.rows.rename(job.rows.with_name("moved"))
    kept = prepare(plan)
    assert "1 + 1" not in text_of(kept) and len(kept.train) == 8 and "cannot be rebuilt" in kept.warnings[0]
    moved.rename(job.rows)
    assert "1 + 1" in text_of(prepare(plan))


def become_a_newer_torch(worker):
    known = TensorProperties.__getstate__
    TensorProperties.__getstate__ = lambda properties: (*known(properties), None)


def test_what_a_newer_torch_saved_opens_under_this_one(model, tmp_path):
    with policy_for(plan_for(model, SFT)) as policy:
        policy.workers.apply(become_a_newer_torch)
        policy.save(tmp_path / "saved")
    stored = FileSystemReader(tmp_path / "saved").read_metadata().state_dict_metadata
    assert stored["weights/model.norm.weight"].properties.dtype == torch.float32
