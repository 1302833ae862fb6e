"""The adapters against the real packages."""

import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from nemo_rl_lite.cli import main
from tests.rollouts import playing, script_the_model

SESSIONS = 4
pytestmark = pytest.mark.skipif(
    not (find_spec("openenv") and find_spec("reasoning_gym")), reason="It needs the extras openenv and reasoning-gym."
)


def adapter(name, **kwargs):
    return playing("") | {"env.environment": name, "env.environment_kwargs": kwargs}


@pytest.fixture(scope="module")
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, Path(__file__).with_name("openenv_server.py"), listener.fileno(), SESSIONS]
        with subprocess.Popen(map(str, command), pass_fds=[listener.fileno()]) as process:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            process.kill()


@pytest.mark.xdist_group("openenv")
def test_each_openenv_episode_has_a_session_of_its_own(job_with, server, monkeypatch):
    script_the_model(monkeypatch, lambda episode: f"<think>Hm.</think>I am {episode.seed}<|im_end|>")
    job = job_with([{"seed": seed} for seed in range(3)])
    settings = adapter("openenv", base_url=server, action_field="words", observation_field="text")
    job.run(settings, {"env.max_concurrency": SESSIONS, "env.timeout_seconds": 120}, length=256)
    for sample in job.lines("samples.jsonl"):
        said, heard, _ = [turn["content"] for turn in sample["completion"]]
        assert sample["prompt"] == [{"role": "user", "content": f"Game {sample['row']}."}]
        assert heard == "1: " + said.removeprefix("<think>Hm.</think>")
        assert (sample["reward"], sample["ending"]) == (2 * sample["row"] + 0.5, "done")


@pytest.mark.exhaustive
@pytest.mark.xdist_group("openenv")
def test_openenv_actions_may_be_json_and_a_wrong_one_is_the_model_s_to_mend(job_with, server, monkeypatch):
    turns = ["words", '{"word": "a"}', '```json\n{"words": "a"}\n```', "Bye"]
    script_the_model(monkeypatch, lambda episode: turns[len(episode.turns)] + "<|im_end|>")
    sizes = {"grpo.num_prompts_per_step": 1, "grpo.max_rollout_turns": 4, "env.timeout_seconds": 120}
    job = job_with([{"seed": 1}]).run(adapter("openenv", base_url=server), sizes, length=512)
    sample = job.lines("samples.jsonl")[0]
    assert sample["prompt"][0]["content"] == '{"text": "Game 1."}'
    observations = [turn["content"] for turn in sample["completion"][1::2]]
    assert observations == ["Error: Reply with one JSON object.", "Error: That is no valid action.", '{"text": "1: a"}']
    assert sample["step_rewards"] == [0, 0, 1.25, 0]


@pytest.mark.xdist_group("reasoning_gym")
def test_reasoning_gym_makes_each_row_s_problem_and_scores_it(job_with, monkeypatch):
    import reasoning_gym

    problems = reasoning_gym.create_dataset("chain_sum", size=3, seed=0, max_terms=3)

    def say(episode):
        answer = problems[episode.prompt.row]["answer"] if episode.seed % 2 else "none"
        return f"<think><answer>0</answer></think>So <answer>{answer}</answer><|im_end|>"

    script_the_model(monkeypatch, say)
    settings = adapter("reasoning_gym", task="chain_sum", config={"max_terms": 3})
    job = job_with([{"seed": seed} for seed in range(3)]).run(settings, {"grpo.max_rollout_turns": 1}, length=512)
    samples = job.lines("samples.jsonl")
    for sample in samples:
        assert sample["prompt"][0]["content"].startswith(problems[sample["row"]]["question"].strip())
        assert sample["reward"] == ("none" not in sample["completion"][0]["content"])
    assert {sample["reward"] for sample in samples} == {0, 1}


@pytest.mark.xdist_group("reasoning_gym")
def test_an_unknown_reasoning_gym_task_is_refused_at_once(job, capsys):
    assert main(job.arguments({"env.environment": "reasoning_gym", "env.environment_kwargs.task": "sums"})) == 2
    assert "'sums' not registered" in capsys.readouterr().err
