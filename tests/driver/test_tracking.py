"""Each tracker with its real library, offline, and the report."""

import json
import sys
from html import unescape

import numpy as np
import pytest

from nemo_rl_lite.algorithms.advantages import group_advantages
from nemo_rl_lite.data.tokenization.completions import CompletionReader
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.driver.tracking import lines
from tests.data.fixtures import write_jsonl
from tests.driver.test_resume import stop_after
from tests.jobs import GRPO, ROOT, SFT, finished

FOUR_STEPS = SFT | {"sft.max_num_steps": 4}
HOSTILE = "</script></div><script>document.title = 'ran'</script><img src=x onerror=\"document.title='ran'\">"


def resumed(job, settings):
    stop_after(job, 2, FOUR_STEPS, settings)
    return [(line["step"], pytest.approx(line["train/loss"])) for line in job.run(FOUR_STEPS, settings).lines()]


def test_tensorboard_continues_its_curve(job):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    expected = resumed(job, {"logger.tensorboard_enabled": True})
    events = EventAccumulator(str(job.folder / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("train/loss")] == expected


def test_mlflow_continues_its_run(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    expected = resumed(job, {"logger.mlflow_enabled": True, "logger.mlflow.tracking_uri": uri})
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("nemo_rl_lite").experiment_id])
    assert [(one.step, one.value) for one in client.get_metric_history(run.info.run_id, "train/loss")] == expected


def offline_wandb(monkeypatch, folder):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(folder))


def test_wandb_continues_under_one_id(job, tmp_path, monkeypatch):
    offline_wandb(monkeypatch, tmp_path)
    resumed(job, {"logger.wandb_enabled": True})
    stored = sorted(job.folder.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in stored}) == 1
    logged = b"".join(file.read_bytes() for file in stored)
    assert all(json.dumps(line["train/loss"]).encode() in logged for line in job.lines())


def test_a_tracker_that_fails_does_not_end_the_run(job, capsys):
    job.run(SFT, {"logger.mlflow_enabled": True, "logger.mlflow.tracking_uri": "nonsense://nowhere"})
    assert "mlflow failed, and the run goes on" in capsys.readouterr().err and (job.folder / "hf").is_dir()


def test_each_step_logs_its_speed_and_a_chosen_one_is_profiled(job):
    line = job.run(GRPO, {"logger.profile_steps": [2]}).lines()[0]
    phases = [line[f"time/{phase}"] for phase in ("sampling", "rewards", "training", "optimizer", "overhead")]
    assert sum(phases) == pytest.approx(line["time/step"]) and min(phases) > 0
    assert 0 < line["perf/mfu"] < 1 and line["perf/tokens_per_second"] > 0 and line["perf/peak_memory_gib"] > 0
    [trace] = (job.folder / "profiles").iterdir()
    assert trace.name == "step_2.json" and any(
        "aten::" in one["name"] for one in json.loads(trace.read_bytes())["traceEvents"]
    )


@pytest.fixture
def hostile_report(job, tmp_path, monkeypatch):
    monkeypatch.setattr(CompletionReader, "texts", lambda _, rows, __: [HOSTILE] * len(rows))
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": HOSTILE, "answer": HOSTILE}])
    job.run(GRPO, {"data.train.data_path": str(rows), "data.validation.data_path": str(rows)}, length=256)
    return job.folder / "report.html"


def test_text_in_the_report_stays_text(hostile_report):
    page = hostile_report.read_text()
    assert "<script" not in page and "<img" not in page and unescape(page).count(HOSTILE) == 3 * (2 * 4 + 1)
    assert "train/reward" in page and "<polyline" in page and "http" not in page.replace("http-equiv", "")


def test_a_browser_shows_the_reward_first_and_runs_none_of_the_text(hostile_report):
    command = ["unshare", "--net", "--map-root-user", sys.executable, ROOT / "tests/browser.py", hostile_report]
    seen = json.loads(finished(command).stdout)
    assert seen["title"] == "run" and seen["requests"] == [hostile_report.as_uri()] and not seen["messages"]
    assert seen["charts"][:2] == ["val/reward", "train/reward"] and "train/loss" not in seen["charts"]
    assert "train/loss" in seen["charts_when_opened"] and seen["curve_width"] > 200 and not seen["scrolls_sideways"]
    training, validation = seen["tables"]
    assert training[0] == ["Step", "Row", "Prompt", "Completion", "Answer", "Reward", "Advantage"]
    assert training[1][:5] == ["2", "0\nrows", HOSTILE, HOSTILE, HOSTILE] == validation[1][:5]


def test_samples_name_their_row_answer_and_advantage_and_each_source_has_its_metrics(job, tmp_path):
    easy = [
        {"prompt": "long " * 200, "answer": "dropped"},
        *({"prompt": f"a {n}", "answer": f"e{n}"} for n in range(3)),
    ]
    data = {"easy": easy, "hard": [{"prompt": f"b {n}", "answer": f"h{n}"} for n in range(3)]}
    paths = [str(write_jsonl(tmp_path / f"{name}.jsonl", rows)) for name, rows in data.items()]
    whole = {"grpo.num_prompts_per_step": 6, "grpo.max_num_steps": 1, "logger.num_samples_per_step": 24}
    [metrics] = job.run(GRPO, whole, {"data.train.data_path": paths, "data.validation.data_path": paths}).lines()
    samples = job.lines("samples.jsonl")
    assert [one["split"] for one in samples] == ["train"] * 24 + ["validation"] * 6
    assert all(data[one["source"]][one["row"]] == {"prompt": one["prompt"], "answer": one["answer"]} for one in samples)
    rewards = np.reshape([one["reward"] for one in samples[:24]], (6, 4))
    expected = group_advantages(rewards, normalize=True, leave_one_out=False).ravel().tolist()
    assert [one["advantage"] for one in samples] == expected + [None] * 6 and any(expected)
    for name in data:
        for prefix, some in (("train", samples[:24]), ("val", samples[24:])):
            mean = np.mean([one["reward"] for one in some if one["source"] == name])
            assert metrics[f"{prefix}/sources/{name}/reward"] == pytest.approx(mean)


def test_rows_that_name_their_source_have_metrics_for_each(job, tmp_path):
    rows = write_jsonl(tmp_path / "mix.jsonl", [{"prompt": "a", "data_source": name} for name in ("x/y", "z", "z")])
    line = job.run(GRPO, {"data.train.data_path": str(rows)}).lines()[0]
    assert line["train/sources/x/y/reward"] + 2 * line["train/sources/z/reward"] == pytest.approx(
        3 * line["train/reward"]
    )


def test_each_source_s_loss_is_that_of_a_run_on_it_alone(job, tmp_path):
    data = {name: [{"prompt": f"{name} {n}", "completion": name * (n + 1)} for n in range(2)] for name in ("p", "qq")}
    paths = {name: str(write_jsonl(tmp_path / f"{name}.jsonl", rows)) for name, rows in data.items()}
    first = SFT | {"sft.max_num_steps": 1, "sft.val_at_start": True}
    both = {"data.train.data_path": [*paths.values()], "data.validation.data_path": [*paths.values()]}
    start, step = job.run(first, both, workers=2).lines()
    for name, path in paths.items():
        [alone] = job.named(name).run(SFT, {"sft.max_num_steps": 1, "data.train.data_path": path}).lines()
        assert step[f"train/sources/{name}/loss"] == pytest.approx(alone["train/loss"], rel=1e-5)
        assert start[f"val/sources/{name}/loss"] == pytest.approx(alone["train/loss"], rel=1e-5)
        assert step[f"train/sources/{name}/tokens"] == alone["train/tokens"]


def test_a_limit_on_validation_rows_leaves_out_no_source(job, rows, tmp_path, capsys):
    few = write_jsonl(tmp_path / "few.jsonl", [{"prompt": "a", "completion": "b"}])
    last = job.run(SFT, {"data.validation.data_path": [str(rows), str(few)], "sft.max_val_samples": 2}).lines()[-1]
    assert {f"val/sources/{name}/loss" for name in (rows.stem, "few")} <= last.keys()
    assert "2 of 11 to validate" in capsys.readouterr().out


def test_w8_trackers_show_how_a_run_ended(job, tmp_path, monkeypatch):
    import wandb
    from mlflow import MlflowClient

    monkeypatch.chdir(tmp_path)
    offline_wandb(monkeypatch, tmp_path)
    uri, codes, finish = f"sqlite:///{tmp_path}/mlflow.db", [], wandb.Run.finish
    monkeypatch.setattr(wandb.Run, "finish", lambda run, exit_code: codes.append(exit_code) or finish(run, exit_code))
    both = {"logger.mlflow_enabled": True, "logger.mlflow.tracking_uri": uri, "logger.wandb_enabled": True}

    def shown():
        return MlflowClient(uri).get_run(json.loads((job.folder / "mlflow_run.json").read_text())["id"]).info.status

    stop_after(job, 1, SFT, both)
    assert (shown(), codes) == ("KILLED", [1])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Policy, "export_hf", lambda *_: 1 / 0)
        job.run(SFT, both)
    assert (shown(), codes) == ("FAILED", [1, 1])
    job.run(SFT, both)
    assert (shown(), codes) == ("FINISHED", [1, 1, 0])


def test_a_line_that_a_kill_cut_short_is_dropped(tmp_path):
    (file := tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n{"ste')
    lines.rewind(file, 2)
    assert file.read_text() == '{"step": 1}\n{"step": 2}\n'
