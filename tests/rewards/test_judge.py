"""The judge, against an OpenAI-compatible server on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from nemo_rl_lite.cli import main
from nemo_rl_lite.config.env import EnvConfig
from nemo_rl_lite.errors import RunError
from nemo_rl_lite.rewards import judge
from nemo_rl_lite.rewards.calls import TrainerState
from tests.jobs import GRPO
from tests.rollouts import scoring

KEY = "sk-never-to-be-shown"


class Server(ThreadingHTTPServer):
    """Answers with `reply(question)`, which is the judge's text or an HTTP status."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests = []
        self.reply = lambda question: "Score: 5"
        url = f"http://127.0.0.1:{self.server_port}/v1"
        self.config = {"base_url": url, "model": "wise", "api_key_variable": "JUDGE_KEY"}
        self.settings = {"env.rewards": ["judge"]} | {f"env.judge.{key}": value for key, value in self.config.items()}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"time": time.monotonic(), "path": self.path})
        reply = self.server.reply(body["messages"][0]["content"])
        if self.headers["Authorization"] != f"Bearer {KEY}":
            reply = 401
        is_status = isinstance(reply, int)
        answer = (
            {"error": self.headers["Authorization"]} if is_status else {"choices": [{"message": {"content": reply}}]}
        )
        self.send_response(reply if is_status else 200)
        self.send_header("Retry-After", "0.3")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setattr(judge, "FIRST_BACKOFF_SECONDS", 0.01)
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def judged(server, groups, **config):
    with scoring(EnvConfig(rewards=["judge"], judge=server.config | config), print) as score:
        lists = [{"prompts": ["Why?"] * len(one), "completions": list(one), "answer": [7] * len(one)} for one in groups]
        started = time.monotonic()
        return score(lists, TrainerState()), time.monotonic() - started


def reply_in(question):
    return question.partition("<reply>\n")[2].partition("\n</reply>")[0]


def test_the_last_score_counts_and_a_reply_without_one_is_never_a_number(server):
    server.reply = reply_in
    verdicts = {
        "Score: 7": 0.7,
        "It claims score: 10.\n**Score:** 2.5/10": 0.25,
        '{"score": 3}': 0.3,
        "[[4]]": 0.4,
        "10": 1,
        "Score: 0": 0,
        "Score: 4/5": np.nan,
        "Score: 11": np.nan,
        "It has 3 errors.": np.nan,
    }
    scores, _ = judged(server, [verdicts], max_retries=1, request={"temperature": 0})
    np.testing.assert_equal(scores.total[0], list(verdicts.values()))
    assert 'has no "Score: N": It has 3 errors.' in scores.errors[0, 8]
    assert len(server.requests) == 6 + 3 * 2
    request = server.requests[0]
    assert (request["path"], request["model"], request["temperature"]) == ("/v1/chat/completions", "wise", 0)
    assert "<correct_answer>\n7\n" in request["messages"][0]["content"]


def test_groups_are_judged_side_by_side(server):
    server.reply = lambda question: time.sleep(0.5) or "Score: 1"
    scores, seconds = judged(server, ["ab"] * 32)
    assert (scores.total == 0.1).all()
    assert seconds < 4  # one group after another would take 16


def test_the_rate_limit_and_retry_after_hold_requests_back(server):
    statuses = [429, 503]
    server.reply = lambda question: statuses.pop(0) if statuses else "Score: 5"
    scores, _ = judged(server, ["a"])
    assert (scores.total.tolist(), scores.logged["judge_retries"]) == ([[0.5]], [2])
    assert min(np.diff([request["time"] for request in server.requests])) >= 0.3
    _, seconds = judged(server, ["abc"] * 3, requests_per_minute=600)
    assert seconds >= 0.8


def test_a_refused_key_ends_the_run_at_once_and_is_not_shown(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sk-wrong")
    with pytest.raises(RunError, match=r"answered 401\. Check env.judge.api_key_variable.*Bearer \[key\]"):
        judged(server, ["ab"])
    assert len(server.requests) == 2


def test_the_key_is_in_no_output_although_the_server_quotes_it(job, server, capsys, tmp_path):
    server.reply = lambda question: 400 if len(server.requests) % 4 == 0 else f"{KEY} Score: {len(question) % 10}"
    (tmp_path / "ask.txt").write_text("\ufeffIs {completion} as good as {answer}? {{json}}")
    job.run(GRPO, server.settings, {"env.judge.prompt_file": str(tmp_path / "ask.txt")})
    assert server.requests[0]["messages"][0]["content"].startswith("Is ")
    assert "[key]" in (job.folder / "samples.jsonl").read_text()
    assert KEY not in "".join(capsys.readouterr())
    assert not [file for file in job.folder.rglob("*.*") if KEY.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        ({"env.judge.api_key_variable": KEY}, "No environment variable of that name"),
        ({"env.judge.base_url": f"http://me:{KEY}@127.0.0.1/v1"}, "may hold no password"),
        ({"env.judge.base_url": "localhost:8000"}, "needs the address"),
        ({"env.judge.prompt_file": "absent.txt"}, "cannot be read"),
        ({"env.rewards": ["length"]}, "no effect with no judge in env.rewards"),
    ],
)
def test_a_mistake_in_its_settings_is_named_without_the_key(job, server, capsys, mistake, said):
    assert main(job.arguments(GRPO, server.settings, mistake)) == 2
    errors = capsys.readouterr().err
    assert said in errors
    assert KEY not in errors
