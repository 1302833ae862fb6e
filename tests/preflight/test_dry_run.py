"""What a dry run shows."""

import re
from dataclasses import replace

import pytest

from nemo_rl_lite.cli import main
from tests.data.fixtures import write_jsonl
from tests.jobs import SFT
from tests.worker.test_weights import changed


@pytest.mark.parametrize(("time", "seconds"), [("10", 150), ("10:40", 160), ("0:20:00", 300), ("1-0", 600)])
def test_a_short_slurm_job_is_not_stopped_at_its_start(job, capsys, time, seconds):
    assert main(job.arguments(SFT, {"cluster": "slurm", "cluster.slurm.time": time}, dry_run=True)) == 0
    assert f"--signal=B:USR1@{seconds}\n" in capsys.readouterr().out


def test_a_dry_run_needs_no_weights_and_shows_the_plan(job, model, tmp_path, capsys):
    (changed(model, tmp_path) / "model.safetensors").unlink()
    settings = {"policy.model_name": str(tmp_path / "model"), "device": "cuda", "dry_run": True}
    assert main(job.arguments(SFT, settings, cp=2, length=28)) == 0
    shown = capsys.readouterr().out
    assert "sequences to 4 = 2 x CP 2" in shown
    assert "⟦It is 0<|im_end|>⟧" in shown
    assert "GiB a worker" in shown
    assert re.search(r"[1-9] dropped", shown)
    assert re.search(r"\d% of the first step's tokens", shown)
    assert job.lines("preview.jsonl")
    assert not job.lines()


def test_the_summary_names_every_column(job, tmp_path, capsys):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": "a", "answer": "b</s>", "level": 3}])
    replace(job, rows=rows).run(SFT, dry_run=True)
    said = capsys.readouterr()
    assert "columns used: answer, question; not used: level" in said.out
    assert "Warning: " in said.err
    assert "</s> in a row stays text" in said.err
