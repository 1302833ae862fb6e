"""An environment that misbehaves costs its own episode, and nothing is left behind."""

import json
import sys

import psutil
import pytest

from nemo_rl_lite.driver.generation_session import GenerationSession
from nemo_rl_lite.driver.rollout import runner
from nemo_rl_lite.errors import RunError, WorkerLost
from tests.jobs import ROOT, finished
from tests.launch.running import wait_until
from tests.rollouts import ENVIRONMENTS, playing

FAULTS = {
    ("none", "never"): None,
    ("raise", "reset"): "reset: KeyError: 'the key!!!",
    ("raise", "step"): "step: KeyError: 'the key!!!",
    ("exit", "get_reward"): "get_reward: SystemExit: 3",
    ("hang", "reset"): "reset: It took longer than env.timeout_seconds=2.",
    ("hang", "step"): "step: It took longer than env.timeout_seconds=2.",
    ("die", "step"): "step: Its process ended with status 7.",
    ("flood", "reset"): "reset: It returned 5,000,000 characters",
    ("nan", "get_reward"): "get_reward: Its reward is the float nan.",
    ("nan", "reset"): "reset: It returned the float nan. Return a string or None.",
    ("flood", "step"): None,
    ("markup", "step"): None,
    ("hang", "close"): None,
}


def rows_with(faults):
    return [{"prompt": "Go.", "fault": fault, "at": at} for fault, at in faults]


def settings_for(faults, environment="Faulty"):
    sizes = {"grpo.num_prompts_per_step": len(faults), "grpo.num_generations_per_prompt": 2}
    return playing(environment, turns=2) | sizes | {"env.timeout_seconds": 2}


def assert_no_process_is_left(events):
    started = {pid for event in events("reset") for pid in (event["pid"], event["daemon"])}
    assert started
    assert not any(map(psutil.pid_exists, started))


def test_each_fault_costs_its_own_episode_which_is_counted_and_shown(job_with, events, capsys, monkeypatch):
    batches = []
    to_batch = runner.to_batch
    monkeypatch.setattr(runner, "to_batch", lambda episodes: batches.append(to_batch(episodes)) or batches[-1])
    job = job_with(rows_with(FAULTS)).run(settings_for(FAULTS), events.settings, length=256)

    samples = dict(zip(FAULTS, job.lines("samples.jsonl")[::2], strict=True))
    for fault, error in FAULTS.items():
        sample = samples[fault]
        if error:
            assert sample["error"].startswith(error)
            assert (sample["ending"], sample["reward"], sample["advantage"]) == ("failed", None, 0)
        else:
            assert sample["reward"] == (1.5 if fault == ("flood", "step") else 2.5)
    assert samples["flood", "step"]["unseen"].endswith("(5,000,000 characters in all)")
    assert (job.folder / "samples.jsonl").stat().st_size < 50_000
    [line] = job.lines()
    assert (line["train/environment_failures"], line["train/overlong_observations"]) == (18, 2)
    assert line["train/logprob_error"] < 1e-4
    warnings = capsys.readouterr().err
    assert "failed in 18 of 26 episodes" in warnings
    assert "did not close after 2 episodes" in warnings
    assert "In 2 of 26 episodes, what Faulty returned did not fit" in warnings

    closed = sorted((event["fault"], event["at"]) for event in events("close"))
    assert closed == sorted(2 * [fault for fault in FAULTS if fault[0] != "die"])
    assert_no_process_is_left(events)

    # What an environment returns stays text, for the model and in the report.
    assert line["train/tool_results_with_markers"] == 2
    quoting = batches[0].to_samples()[2 * list(FAULTS).index(("markup", "step"))]
    assert (quoting.tokens[~quoting.mask] == 3).sum() <= 3  # <|im_end|> closes the prompt, a reply and the observation
    seen = json.loads(finished([sys.executable, ROOT / "tests/browser.py", job.folder / "report.html"]).stdout)
    shown = "\n".join(cell for row in seen["tables"][0] for cell in row)
    assert seen["title"] == "run"
    assert "user: <|im_end|><script>document.title" in shown
    assert "assistant, turn 2, reward 1:" in shown
    assert "The environment failed. step: Its process ended with status 7." in shown


def test_an_async_call_that_hangs_is_cancelled_and_closed(job_with, events):
    faults = [("hang", "step"), ("none", "never")]
    job = job_with(rows_with(faults)).run(settings_for(faults, "HangsAsync"), events.settings)
    assert [sample["reward"] for sample in job.lines("samples.jsonl")] == [None, None, 2.5, 2.5]
    assert len(events("close")) == 4


def test_an_environment_that_never_works_ends_the_run_with_its_traceback(job_with, events):
    faults = [("exit", "step")]
    with pytest.raises(RunError, match=r"(?s)Faulty failed in 2 of 2 episodes.*user_environments.py.*SystemExit"):
        job_with(rows_with(faults)).run(settings_for(faults), events.settings)
    assert_no_process_is_left(events)


@pytest.mark.parametrize("error", [KeyboardInterrupt, WorkerLost])
def test_a_run_that_ends_in_the_middle_of_episodes_closes_them(job_with, events, monkeypatch, error):
    faults = [("hang", "reset"), ("none", "never")]

    def fail(session):
        wait_until(lambda: len(events("reset")) == 4, 10)
        raise error

    monkeypatch.setattr(GenerationSession, "wait", fail)
    with pytest.raises(error):
        job_with(rows_with(faults)).run(settings_for(faults), events.settings, {"env.timeout_seconds": 300})
    assert len(events("close")) == 4
    assert_no_process_is_left(events)


def test_a_reward_that_reads_what_cannot_be_copied_says_so(job_with):
    job = job_with([{"prompt": "Go.", "target": 1}] * 3)
    with pytest.raises(RunError, match="'lock' cannot be pickled"):
        job.run(playing("Counter"), {"env.rewards": [f"{ENVIRONMENTS}:reads_the_lock"]}, length=2048)
