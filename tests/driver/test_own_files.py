"""We delete or replace only what we wrote."""

import json
import shutil

import pytest
import torch

from nemo_rl_lite.cli import main
from nemo_rl_lite.driver.run import run
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.storage import atomic_files, manifest
from tests.jobs import EVERY_STEP, FOUR_STEPS, SFT, assert_same_run, plan_for, stop_after
from tests.ranks import policy_for
from tests.tiny import weights_in


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def assert_refused(job, said, *settings):
    """The refusal must come before any worker starts, and with nothing changed."""
    before = contents(job.folder)
    with pytest.raises(UserError, match=said):
        run(job.plan(*settings), lambda *_: pytest.fail("A worker was started."))
    assert before.items() <= contents(job.folder).items()


@pytest.fixture
def finished_run(baseline):
    return baseline(SFT, EVERY_STEP)


@pytest.fixture
def longer_run(baseline):
    return baseline(FOUR_STEPS)


@pytest.fixture
def done(job, finished_run):
    return job.copied_from(finished_run)


@pytest.mark.parametrize(
    "name",
    [
        *("hf", "hf/notes.txt", "config.yaml", "plan.json", "preview.jsonl", "run.json", "metrics.jsonl"),
        *("samples.jsonl", "report.html", "checkpoints", "checkpoints/step_10/training_info.json"),
    ],
)
def test_what_no_run_wrote_is_found_at_preflight(job, name):
    (job.folder / name).parent.mkdir(parents=True)
    (job.folder / name).write_text('{"mine": true}\n')
    assert_refused(job, "is in the way", SFT)


def test_the_starting_model_and_another_run_s_export_are_not_replaced(job, finished_run):
    shutil.copytree(finished_run.folder / "hf", job.folder / "hf")
    assert_refused(job, "it is the starting model", SFT, {"policy.model_name": str(job.folder / "hf")})
    assert_refused(job, "this run did not write it", SFT)


def test_an_export_that_was_edited_is_not_replaced(done):
    (done.folder / "hf/generation_config.json").write_text('{"temperature": 0.6}')
    assert_refused(done, "generation_config.json has been changed", FOUR_STEPS)


def test_files_added_to_a_run_s_folders_stay(done, longer_run, capsys):
    added = [
        "hf/README.md",
        "hf/evals/gsm8k.json",
        "checkpoints/step_1/notes.txt",
        ".paper.draft",
        "checkpoints/.a.draft",
    ]
    for name in added:
        (done.folder / name).parent.mkdir(exist_ok=True)
        (done.folder / name).write_text(name)
    assert_same_run(done.run(FOUR_STEPS, EVERY_STEP), longer_run, tolerance=0)
    assert [(done.folder / name).read_text() for name in added] == added
    assert done.checkpoints() == [".a.draft", "step_1", "step_3", "step_4"]
    assert capsys.readouterr().err.count("it holds notes.txt") == 1


def test_an_export_of_format_1_has_no_manifest_and_is_known_all_the_same(done, longer_run):
    (done.folder / "hf" / manifest.MANIFEST).unlink()
    (done.folder / "hf/README.md").write_text("mine")
    assert_same_run(done.run(FOUR_STEPS), longer_run, tolerance=0)
    assert contents(done.folder / "hf") == contents(longer_run.folder / "hf") | {"README.md": b"mine"}


def test_the_api_replaces_only_its_own(finished_run, tmp_path):
    start = shutil.copytree(finished_run.folder / "hf", tmp_path / "start")
    mine = tmp_path / "mine"
    mine.mkdir()
    (mine / "thesis.tex").write_text("years")
    before = contents(tmp_path)
    with policy_for(plan_for(start, SFT)) as policy:
        for write in (policy.export_hf, policy.save):
            for folder in (start, mine, tmp_path, mine / "thesis.tex"):
                with pytest.raises(UserError, match="is in the way"):
                    write(folder)
            assert before == contents(tmp_path)
        for write in (policy.export_hf, policy.save):
            folder = tmp_path / write.__name__
            write(folder)
            (folder / "notes.txt").write_text("mine")
            write(folder)
            assert manifest.foreign_files(folder) == ["notes.txt"]
        policy.load(tmp_path / "save")


def test_links_are_followed_and_never_pruned(done, longer_run, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    for name in ("hf", "checkpoints/step_2"):
        (done.folder / name).symlink_to(shutil.move(done.folder / name, disk))
    (done.folder / ".hf.old.draft").symlink_to(disk / "step_2")  # such a link is what the first release left
    archived = contents(disk / "step_2")
    assert_same_run(done.run(FOUR_STEPS, EVERY_STEP), longer_run, tolerance=0)
    torch.testing.assert_close(weights_in(disk / "hf"), weights_in(longer_run.folder / "hf"), atol=0, rtol=0)
    assert (done.folder / "hf").is_symlink() and contents(disk / "step_2") == archived
    assert done.checkpoints() == ["step_2", "step_3", "step_4"] and main(done.arguments(FOUR_STEPS)) == 0


def test_a_temporary_name_that_is_a_link_is_not_written_through(tmp_path):
    mine = tmp_path / "mine"
    mine.write_text("mine")
    file = tmp_path / "run.json"
    atomic_files.tmp_path_of(file).symlink_to(mine)
    atomic_files.write_text(file, "ours")
    assert contents(tmp_path) == {"mine": b"mine", "run.json": b"ours"}


def test_a_run_whose_checkpoints_are_gone_does_not_start_again_from_nothing(done):
    shutil.rmtree(done.folder / "checkpoints")
    assert main(done.arguments(SFT)) == 0
    assert_refused(done, "holds no checkpoint.*policy.model_name=", FOUR_STEPS)
    stopped = done.named("stopped")
    stop_after(stopped, 1, SFT)
    shutil.rmtree(stopped.folder / "checkpoints")
    assert_refused(stopped, "holds no checkpoint", SFT)


def test_lines_that_are_blank_or_damaged_are_repaired_with_a_warning(done, longer_run, capsys):
    file = done.folder / "metrics.jsonl"
    first, second = file.read_bytes().splitlines()
    file.write_bytes(b"\xef\xbb\xbf" + first + b"\r\n\r\n\0\0\xff\n" + second[:20])
    assert_same_run(done.run(FOUR_STEPS), longer_run, tolerance=0)
    assert "had 2 line(s) with no step, from line 2" in capsys.readouterr().err
    assert [json.loads(line)["step"] for line in file.read_bytes().splitlines()] == [1, 2, 3, 4]
    assert b"\0\0\xff" in (done.folder / "metrics.jsonl.damaged").read_bytes()


@pytest.mark.parametrize("fast", [False, True])
def test_any_cache_file_that_is_zeroed_is_rebuilt_with_a_warning(job, tmp_path, fast, capsys):
    cache = tmp_path / "cache"
    settings = SFT | {"data.cache_dir": str(cache), "dry_run": True}
    preview = job.run(settings).lines("preview.jsonl")
    stored = [file for file in cache.glob("*/*/**/*") if file.is_file()]
    for file in stored:
        whole = file.read_bytes()
        file.write_bytes(bytes(len(whole)))
        assert job.run(settings, {"data.fast_cache_load": fast}).lines("preview.jsonl") == preview
        assert "was damaged, and has been built again" in capsys.readouterr().err and any(file.read_bytes())
    assert {"tokens.bin", "facts.json", "tokenizer.json"} <= {file.name for file in stored}


def test_metrics_that_were_moved_and_linked_back_grow_where_they_are(done, tmp_path):
    link = done.folder / "metrics.jsonl"
    link.symlink_to(link.rename(tmp_path / "moved.jsonl"))
    done.run(FOUR_STEPS)
    assert link.is_symlink() and len((tmp_path / "moved.jsonl").read_text().splitlines()) == 4
