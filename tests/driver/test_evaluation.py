"""The `eval` command: pass@k and the majority's vote, for a model or a checkpoint."""

import json
import re
import signal
from contextlib import contextmanager
from itertools import combinations
from statistics import fmean

import pytest

from nemo_rl_lite.cli import main
from nemo_rl_lite.config.compose import Composer
from nemo_rl_lite.driver.eval_scores import EvalOptions
from nemo_rl_lite.driver.evaluation import evaluate
from nemo_rl_lite.driver.pass_rates import majority, pass_at, with_interval
from tests.data.fixtures import write_jsonl
from tests.jobs import GRPO, REWARDS, SFT
from tests.ranks import forked, warm_user_code


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(k):
    passed = [False, True, False, False, True, False]
    assert pass_at(k, passed) == pytest.approx(fmean(any(some) for some in combinations(passed, k)))


def test_the_majority_s_vote():
    assert majority(["1", "2", "1", "", "", ""], [True, False, True, False, False, False]) == 1
    assert majority(["1", "2"], [True, False]) == 0.5 and majority([""], [False]) == 0


def test_the_interval_is_wilson_s():
    from scipy.stats import binomtest

    ours = with_interval([1] * 7 + [0] * 13)
    assert (ours["low"], ours["high"]) == pytest.approx(binomtest(7, 20).proportion_ci(method="wilson"))


def run_eval(job, model, **short):
    composer = Composer()
    arguments = job.arguments(GRPO, {"policy.model_name": str(model)}, **short)
    given = composer.settings(composer.points(arguments, sweep=False)[0])
    with warm_user_code():
        evaluate(given, (), EvalOptions(samples=4, pass_reward=0.5), forked)
    return json.loads(max(job.folder.glob("eval_*/eval.json")).read_text())["scores"]


def test_a_checkpoint_scores_as_its_export_does_in_any_layout(job, baseline):
    job.copied_from(baseline(SFT))
    scores = run_eval(job, job.folder / "checkpoints/step_2")
    assert scores == run_eval(job, job.folder / "hf", tp=2) and [*scores] == [
        "pass@1",
        "pass@2",
        "pass@4",
        "majority@4",
    ]
    assert ".eval" not in (job.folder / "eval_1/eval.json").read_text()
    samples = job.lines("eval_1/samples.jsonl")
    assert len(samples) == 40 and scores["pass@1"]["value"] == pytest.approx(
        fmean(one["reward"] >= 0.5 for one in samples)
    )


def test_it_takes_a_training_command_s_arguments_and_names_those_that_it_leaves_out(job, monkeypatch, capsys):
    monkeypatch.setattr("nemo_rl_lite.launch.ray.launcher.on_ray", forked)
    job.run(GRPO)
    assert main(["eval", *job.arguments(GRPO), "dry_run=true"]) == 0 and not list(job.folder.glob("eval_*"))
    assert main(["eval", *job.arguments(GRPO), "--samples", "2"]) == 0 and (job.folder / "eval_1/eval.json").exists()
    output = capsys.readouterr().out
    assert re.search(r"only for training: .*grpo\.max_num_steps", output)
    assert f"add policy.model_name={job.folder / 'hf'}" in output


def test_a_sample_without_a_score_counts_neither_as_right_nor_as_wrong(job):
    scores = run_eval(job, job.model, **{"env.rewards": [f"{REWARDS}:right_or_failed"]})
    assert scores["pass@1"]["value"] == 1 and "pass@4" not in scores
    assert json.loads((job.folder / "eval_1/eval.json").read_text())["unscored_samples"] == 10


def test_an_sft_command_on_a_mix_gets_scores_for_each_source(job, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("nemo_rl_lite.launch.ray.launcher.on_ray", forked)
    sources = {"big": [{"prompt": "a", "answer": ""}] * 6, "small": [{"prompt": "b", "answer": ""}] * 3}
    paths = [str(write_jsonl(tmp_path / f"{name}.jsonl", rows)) for name, rows in sources.items()]
    settings = {"data.train.data_path": paths, "data.overlong_rows": "cut", "policy.generation.max_new_tokens": 8}
    settings["env.rewards"] = [f"{REWARDS}:even_share", "exact_match"]
    assert main(["eval", *job.arguments(SFT, settings), "--rows", "3", "--pass-reward", "0.5"]) == 0
    samples = job.lines("eval_1/samples.jsonl")
    assert {(one["source"], one["row"]) for one in samples} == {("big", 0), ("big", 1), ("small", 0)}
    scores = json.loads((job.folder / "eval_1/eval.json").read_text())["sources"]
    for name in sources:
        passed = [one["reward"] >= 0.5 for one in samples if one["source"] == name]
        assert scores[name]["pass@1"]["value"] == pytest.approx(fmean(passed))
    assert "The reward exact_match scored no sample" in capsys.readouterr().err


def test_sigterms_leave_no_export_of_the_checkpoint_behind(job, baseline, monkeypatch, capsys):
    @contextmanager
    def terminated(*_):
        try:
            assert list(job.folder.glob("checkpoints/.eval*"))
            yield signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)

    job.copied_from(baseline(SFT))
    monkeypatch.setattr("nemo_rl_lite.launch.ray.launcher.on_ray", terminated)
    previous = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGTERM, signal.SIGHUP)}
    status = main(["eval", *job.arguments(GRPO, {"policy.model_name": str(job.folder / "checkpoints/step_2")})])
    for number, handler in previous.items():
        signal.signal(number, handler)
    assert status == 1 and capsys.readouterr().err == "Interrupted.\n" and job.checkpoints() == ["step_2"]
