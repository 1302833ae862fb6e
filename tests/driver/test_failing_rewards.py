"""A failure is never a number."""

import json
import textwrap
import time

import numpy as np
import psutil
import pytest

from nemo_rl_lite.cli import main
from nemo_rl_lite.config.settings import EnvConfig
from nemo_rl_lite.errors import RunError
from nemo_rl_lite.rewards.calls import TrainerState
from tests.data.fixtures import write_jsonl
from tests.jobs import GRPO, REWARDS, assert_same_run, stop_after
from tests.launch.running import wait_until
from tests.rollouts import scoring

STATE = TrainerState()
SIX_STEPS = GRPO | {"grpo.max_num_steps": 6}
EVEN_SHARE = "[sum(token % 2 == 0 for token in tokens) / len(tokens) for tokens in kwargs['completion_ids']]"


@pytest.fixture
def reward(tmp_path):
    """From a function's body, its name. The body sees `calls`, the number of calls so far in any process."""

    def write(body):
        head = f"""\
            import os, pathlib, subprocess, sys, time, numpy as np
            here = pathlib.Path({str(tmp_path)!r})
            def reward(completions, **kwargs):
                with (here / "calls").open("a") as log:
                    calls = log.tell()
                    log.write(".")
            """
        (tmp_path / "mine.py").write_text(textwrap.dedent(head) + textwrap.indent(textwrap.dedent(body), "    "))
        return f"{tmp_path / 'mine.py'}:reward"

    return write


def scored(names, *groups, **settings):
    warnings = []
    with scoring(EnvConfig(rewards=names, **{"num_workers": 1} | settings), warnings.append) as score:
        return score([{"completions": list(group)} for group in groups], STATE), warnings


def test_a_group_is_tried_again_whole_and_then_fails_whole(reward):
    votes = reward("""
        assert calls and "!" not in completions
        return [completions.count(one) / len(completions) for one in completions]""")
    scores, [warning] = scored([votes], "aaab")
    assert scores.total.tolist() == [[0.75, 0.75, 0.75, 0.25]] and (scores.failures, scores.retries) == (0, 1)
    assert "second try: AssertionError" in warning
    scores, _ = scored([votes], "aaab", "aa!b")
    assert np.isnan(scores.total[1]).all() and scores.failures == 4


def test_a_failure_of_one_reward_leaves_the_sample_out_and_none_does_not(reward):
    penalty = reward("return [-1, float('nan'), None, -1]")
    scores, _ = scored([f"{REWARDS}:moody", penalty], "1234")
    np.testing.assert_equal(scores.total, [[0, np.nan, 3, 3]])
    assert scores.failures == 1 and [*scores.errors] == [(0, 1)]


def test_a_failed_sample_is_shown_and_gets_no_advantage(job, reward):
    job.run(GRPO, {"env.rewards": [f"{REWARDS}:even_share", reward("return [float('inf'), -1, -1, -1]")]})
    failed = job.lines("samples.jsonl")[::4]
    assert all(one["advantage"] == 0 and one["reward"] is None and "inf" in one["error"] for one in failed)
    assert [(line["train/reward_failures"], line["train/unscored_samples"]) for line in job.lines()] == [(3, 3)] * 2


@pytest.mark.parametrize(("steps", "logged"), [(2, 1), (9, 2)])
def test_a_run_in_which_nothing_is_scored_ends_early_with_the_cause(job, reward, steps, logged):
    with pytest.raises(RunError, match=r"No sample got a score.*returned None"):
        job.run(GRPO, {"env.rewards": [reward("return [None] * 4")], "grpo.max_num_steps": steps})
    assert [line["train/unscored_samples"] for line in job.lines()] == [12] * logged
    assert not (job.folder / "hf").exists()


def test_rewards_that_teach_nothing_are_warned_of(job, reward, capsys):
    job.run(GRPO, {"env.rewards": [reward("return [0] * 4")], "grpo.max_num_steps": 11})
    assert capsys.readouterr().err.count("teaches nothing") == 1


@pytest.mark.parametrize(("answered", "workers"), [(0, 1), (3, 1), (3, 2)])
def test_a_reward_that_hangs_ends_the_run_within_two_time_outs_and_leaves_no_child(reward, tmp_path, answered, workers):
    hangs = reward(f"""
        if calls >= {answered}:
            children = [subprocess.Popen(["sleep", "300"], start_new_session=apart).pid for apart in (False, True)]
            children.append(os.fork() or time.sleep(300))
            (here / f"{{os.getpid()}}.pids").write_text(str(children))
            time.sleep(300)
        return [0, 1]""")
    with pytest.raises(RunError, match=r"does not answer.*timeout_seconds=1 "):
        scored([hangs], *["ab"] * 32, timeout_seconds=1, num_workers=workers)
    lists = sorted(tmp_path.glob("*.pids"), key=lambda file: file.stat().st_mtime)
    assert 2 <= len(lists) <= 3 * workers - 1 and time.time() - lists[0].stat().st_mtime < 2 * 1 + 4
    children = {pid for file in lists for pid in json.loads(file.read_text())}

    def have_ended():
        running = (process for process in psutil.process_iter(["status"]) if process.pid in children)
        return all(process.info["status"] == psutil.STATUS_ZOMBIE for process in running)

    wait_until(have_ended, 5)


def test_groups_that_hang_one_after_another_do_not_end_a_reward_that_still_answers():
    scores, _ = scored([f"{REWARDS}:moody"], "12", ["hang", "1"], ["1", "hang"], "34", timeout_seconds=0.5)
    assert scores.failures == 4 and scores.total[[0, 3]].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("sys.exit()", "SystemExit"),
        ("return {0: 0.5, 1: 0.5}", "It returned the dict"),
        ("return '10'", "It returned the str"),
        ("return [{'score': 1}] * 2", "It gave a completion the dict"),
        ("pass", "It returned None"),
    ],
)
def test_what_is_no_list_of_scores_is_a_clear_error(reward, body, said):
    with pytest.raises(RunError, match=f"(?s)failed on 2 of 2 samples.*{said}"):
        scored([reward(body)], "ab")


def test_a_file_that_exits_on_import_is_a_user_error(job, tmp_path, capsys):
    file = tmp_path / "script.py"
    file.write_text("raise SystemExit(0)")
    assert main(job.arguments(GRPO, {"env.rewards": [f"{file}:reward"]})) == 2
    assert "raised SystemExit" in capsys.readouterr().err


def test_whatever_is_logged_gives_strict_json(job, reward):
    logs = reward("""
        kwargs["log_metric"](np.int64(3), np.nan)
        kwargs["log_extra"](np.str_("odd"), [{np.int64(1): [np.float32("nan")]}, np.arange(2), lambda: 0, "\\ud800"])
        return np.arange(4, dtype=np.float32)""")
    job.run(GRPO, {"env.rewards": [logs]})
    for name in ("metrics.jsonl", "samples.jsonl"):
        for line in (job.folder / name).read_text().splitlines():
            json.loads(line, parse_constant=pytest.fail)
    json.loads((job.folder / "checkpoints/step_2/checkpoint.json").read_text(), parse_constant=pytest.fail)
    assert [one["extras"]["odd"] for one in job.lines("samples.jsonl")[:2]] == [{"1": [None]}, [0, 1]]
    assert job.lines()[0]["train/logged/3"] is None


def test_a_dry_run_finds_a_typo_unless_told_not_to(job, reward, capsys):
    dry = GRPO | {"env.rewards": [reward("return [len(one) for one in completion]")], "dry_run": True}
    assert main(job.arguments(dry)) == 2
    errors = capsys.readouterr().err
    assert "NameError" in errors and "env.score_in_dry_run=false" in errors
    assert main(job.arguments(dry, {"env.score_in_dry_run": False})) == 0
    assert main(job.arguments(GRPO, dry_run=True)) == 0


def test_an_edited_reward_goes_on_with_a_warning_that_is_kept(job, reward, capsys):
    settings = SIX_STEPS | {"env.rewards": [reward(f"return {EVEN_SHARE}")]}
    stop_after(job, 1, settings)
    stop_after(job, 2, settings)
    reward("return [0, 1, 2, 3]")
    stop_after(job, 3, settings)
    job.run(settings)
    [kept] = json.loads((job.folder / "run.json").read_text())["warnings"]
    assert "mine.py:reward has changed. Steps up to 2" in kept and capsys.readouterr().err == f"Warning: {kept}\n"


def test_a_reward_that_stops_answering_costs_no_finished_step(job, reward, tmp_path):
    outage = reward(f"""
        while kwargs["trainer_state"].global_step == 3 and (here / "outage").exists():
            time.sleep(1)
        return {EVEN_SHARE}""")
    settings = SIX_STEPS | {"env.rewards": [outage]}
    (tmp_path / "outage").touch()
    with pytest.raises(RunError, match="does not answer"):
        job.run(settings, {"env.timeout_seconds": 1})
    assert job.checkpoints() == ["step_3"]
    (tmp_path / "outage").unlink()
    assert_same_run(job.run(settings), job.named("whole").run(settings), tolerance=0)


@pytest.mark.parametrize(("size", "said"), [(1, "10 of 10 validation samples"), (4, "4 of 4 samples")])
def test_training_and_validation_do_not_excuse_each_other_s_failures(job, rows, reward, size, said):
    fails = reward(f"""
        assert len(completions) != {size} or kwargs["trainer_state"].global_step == 0
        return {EVEN_SHARE}""")
    with pytest.raises(RunError, match=f"(?s){said}.*AssertionError"):
        job.run(SIX_STEPS, {"env.rewards": [fails], "data.validation.data_path": str(rows), "grpo.val_period": 1})
    assert job.checkpoints() == ["step_3"]


@pytest.mark.parametrize("steps", [2, 5])
def test_one_reward_of_two_that_never_scores_is_warned_of_once(job, reward, steps, capsys):
    job.run(GRPO, {"env.rewards": [f"{REWARDS}:even_share", reward("return [None] * 4")], "grpo.max_num_steps": steps})
    [warning] = capsys.readouterr().err.splitlines()
    assert "The reward reward has scored no sample" in warning


def test_empty_answers_are_counted_before_the_run(job, tmp_path, capsys):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "answer": one} for one in ("", None, " ", "0", "4")])
    job.run(GRPO, {"env.rewards": ["math", "length"], "data.train.data_path": str(rows)}, dry_run=True)
    assert "the rewards that read it give no score (3 rows)" in capsys.readouterr().err
