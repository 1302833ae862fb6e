"""Each tracker with its real library, offline, and the report."""

import json
import sys
import time
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from html import unescape

import numpy as np
import pytest

from nemo_rl_lite.algorithms.advantages import group_advantages
from nemo_rl_lite.data.tokenization.completions import CompletionReader
from nemo_rl_lite.driver import step_metrics
from nemo_rl_lite.driver.generation_client import GenerationClient
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.driver.rollout import group_player, runner
from nemo_rl_lite.driver.rollout.scores import ScoreKeeper
from nemo_rl_lite.driver.rollout.source import RolloutSource
from nemo_rl_lite.driver.run import run
from nemo_rl_lite.driver.tracking import lines
from nemo_rl_lite.driver.train_client import TrainClient
from tests.data.fixtures import write_jsonl
from tests.jobs import FOUR_STEPS, GRPO, ROOT, SFT, Job, finished, stop_after
from tests.ranks import Ranks

HOSTILE = "</script></div><script>document.title = 'ran'</script><img src=x onerror=\"document.title='ran'\">"


shares_the_tracked_run = pytest.mark.xdist_group("trackers")
shares_the_report = pytest.mark.xdist_group("report")


@dataclass
class TrackedRun:
    """A run with every tracker on, and what the trackers said after each time that it ended."""

    job: Job
    mlflow_uri: str
    mlflow_statuses: list[str] = field(default_factory=list)
    wandb_exit_codes: list[int] = field(default_factory=list)

    def mlflow_client(self):
        from mlflow import MlflowClient

        return MlflowClient(self.mlflow_uri)

    def note_mlflow_status(self):
        run_id = json.loads((self.job.folder / "mlflow_run.json").read_text())["id"]
        self.mlflow_statuses.append(self.mlflow_client().get_run(run_id).info.status)

    def losses(self):
        return [(line["step"], pytest.approx(line["train/loss"])) for line in self.job.lines()]


@pytest.fixture(scope="module")
def tracked(model, rows, tmp_path_factory):
    """The run is stopped after step 2, takes its other steps but fails in its export, and then finishes."""
    import wandb

    folder = tmp_path_factory.mktemp("tracked")
    result = TrackedRun(Job(model, rows, folder / "run"), f"sqlite:///{folder}/mlflow.db")
    settings = FOUR_STEPS | {f"logger.{name}_enabled": True for name in ("tensorboard", "mlflow", "wandb")}
    settings["logger.mlflow.tracking_uri"] = result.mlflow_uri
    finish = wandb.Run.finish

    def record_exit_code(wandb_run, exit_code):
        result.wandb_exit_codes.append(exit_code)
        finish(wandb_run, exit_code)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("WANDB_MODE", "offline")
        for name in ("CONFIG", "CACHE", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(folder))
        patch.setattr(wandb.Run, "finish", record_exit_code)

        stop_after(result.job, 2, settings)
        result.note_mlflow_status()
        with patch.context() as failing, pytest.raises(ZeroDivisionError):
            failing.setattr(Policy, "export_hf", lambda *_: 1 / 0)
            result.job.run(settings)
        result.note_mlflow_status()
        result.job.run(settings)
        result.note_mlflow_status()
    assert len(result.losses()) == 4
    return result


@shares_the_tracked_run
def test_tensorboard_continues_its_curve(tracked):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tracked.job.folder / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("train/loss")] == tracked.losses()


@shares_the_tracked_run
def test_mlflow_continues_its_run(tracked):
    client = tracked.mlflow_client()
    [only_run] = client.search_runs([client.get_experiment_by_name("nemo_rl_lite").experiment_id])
    history = client.get_metric_history(only_run.info.run_id, "train/loss")
    assert [(metric.step, metric.value) for metric in history] == tracked.losses()


@shares_the_tracked_run
def test_wandb_continues_under_one_id(tracked):
    stored = sorted(tracked.job.folder.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in stored}) == 1
    logged = b"".join(file.read_bytes() for file in stored)
    assert all(json.dumps(line["train/loss"]).encode() in logged for line in tracked.job.lines())


@shares_the_tracked_run
def test_trackers_show_how_a_run_ended(tracked):
    assert tracked.mlflow_statuses == ["KILLED", "FAILED", "FINISHED"]
    assert tracked.wandb_exit_codes == [1, 1, 0]


@shares_the_tracked_run  # which has imported mlflow
def test_a_tracker_that_fails_does_not_end_the_run(job, capsys):
    job.run(SFT, {"logger.mlflow_enabled": True, "logger.mlflow.tracking_uri": "nonsense://nowhere"})
    assert "mlflow failed, and the run goes on" in capsys.readouterr().err and (job.folder / "hf").is_dir()


def test_each_step_logs_its_speed_and_a_chosen_one_is_profiled(job):
    line = job.run(GRPO, {"logger.profile_steps": [2]}).lines()[0]
    phases = [line[f"time/{phase}"] for phase in ("sampling", "rewards", "training", "optimizer", "overhead")]
    assert sum(phases) == pytest.approx(line["time/step"]) and min(phases) > 0
    assert 0 < line["perf/mfu"] < 1 and line["perf/tokens_per_second"] > 0 and line["perf/peak_memory_gib"] > 0
    [trace] = (job.folder / "profiles").iterdir()
    assert trace.name == "step_2.json"
    assert any("aten::" in event["name"] for event in json.loads(trace.read_bytes())["traceEvents"])


class SkippingClock:
    """Stands in for the module `time`. It runs as usual, and skips ahead within chosen methods."""

    def __init__(self):
        self.skipped = 0

    def perf_counter(self):
        return time.perf_counter() + self.skipped

    def slow_down(self, patch, owner, name, seconds):
        method = getattr(owner, name)

        def slow_method(*arguments, **options):
            self.skipped += seconds
            return method(*arguments, **options)

        patch.setattr(owner, name, slow_method)


def slow_down_the_optimizer(worker):
    clock = SkippingClock()
    patch = pytest.MonkeyPatch()
    patch.setattr(sys.modules[type(worker).__module__], "time", clock)
    clock.slow_down(patch, worker.backend, "optimizer_step", 1_000)


def test_time_is_counted_under_the_phase_that_took_it(job, monkeypatch):
    clock = SkippingClock()
    for module in (step_metrics, runner, group_player):
        monkeypatch.setattr(module, "time", clock)
    clock.slow_down(monkeypatch, GenerationClient, "open_session", 2_000)
    clock.slow_down(monkeypatch, ScoreKeeper, "add_up", 4_000)
    clock.slow_down(monkeypatch, Policy, "store_logprobs", 8_000)
    clock.slow_down(monkeypatch, TrainClient, "train_step", 17_000)  # of which 1,000 are the optimizer's
    clock.slow_down(monkeypatch, RolloutSource, "log", 32_000)  # in no phase

    @contextmanager
    def start_workers(plan, model_folder):
        with Ranks(plan, model_folder) as ranks:
            ranks.apply(slow_down_the_optimizer)
            yield ranks

    run(job.plan(GRPO, kl=0.1), lambda plan, _: nullcontext(partial(start_workers, plan)))
    thousands = {"sampling": 2, "rewards": 4, "logprobs": 8, "training": 16, "optimizer": 1, "overhead": 32, "step": 63}
    expected = {f"time/{phase}": 1_000 * count for phase, count in thousands.items()}
    assert len(job.lines()) == 2
    for line in job.lines():
        assert {name: line[name] for name in expected} == pytest.approx(expected, abs=200)


@pytest.fixture(scope="module")
def hostile_report(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    rows = write_jsonl(folder / "rows.jsonl", [{"prompt": HOSTILE, "answer": HOSTILE}])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CompletionReader, "texts", lambda _, completions, __: [HOSTILE] * len(completions))
        job = Job(model, rows, folder / "run").run(GRPO, {"data.validation.data_path": str(rows)}, length=256)
    return job.folder / "report.html"


@shares_the_report
def test_text_in_the_report_stays_text(hostile_report):
    page = hostile_report.read_text()
    assert "<script" not in page and "<img" not in page and unescape(page).count(HOSTILE) == 3 * (2 * 4 + 1)
    assert "train/reward" in page and "<polyline" in page and "http" not in page.replace("http-equiv", "")


@shares_the_report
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


def test_a_line_that_a_kill_cut_short_is_dropped(tmp_path):
    file = tmp_path / "metrics.jsonl"
    file.write_text('{"step": 1}\n{"step": 2}\n{"ste')
    lines.rewind(file, 2)
    assert file.read_text() == '{"step": 1}\n{"step": 2}\n'
