"""Built-in rewards, and users' functions that misbehave."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nemo_rl_lite.config.settings import EnvConfig
from nemo_rl_lite.data.prompt import Prompt
from nemo_rl_lite.driver.rollout.episode import Episode, reward_arguments
from nemo_rl_lite.driver.rollout.process_pool import ProcessPool
from nemo_rl_lite.driver.rollout.tool_caller import ToolCaller
from nemo_rl_lite.errors import RunError
from nemo_rl_lite.protocol.types import Completion
from nemo_rl_lite.rewards import exact_match_reward, format_reward, length_reward, math_reward
from nemo_rl_lite.rewards.calls import TrainerState
from nemo_rl_lite.rewards.tools import calls_in
from tests.data.fixtures import assistant
from tests.jobs import REWARDS, ROOT
from tests.rollouts import scoring

GSM8K = ROOT.parent / "shared/data/gsm8k/test.jsonl"
STATE = TrainerState(global_step=7, max_completion_length=4)


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        ("2,500", 2500, 1),
        ("**18**", 18, 1),
        ("0.75", r"\frac{3}{4}", 1),
        (r"\boxed{\frac{1}{3^{50}}}", r"\frac{1}{3^{51}}", 0),
        (r"\frac{1}{3^{50}}", r"\frac{1}{3^{51}}", 0),
        ("From 3 we get €18.", "3 * 6 = 18\n#### 18", 1),
        ("It is 18 km", "18", 1),
        ("It is -$5", "-5", 1),
        (r"\boxed{17}, not 18", "18", 0),
        (r"\boxed{2\sqrt{2}}", r"\sqrt{8}", 1),
        ("No idea", "18", 0),
        ("18", "", None),
    ],
)
def test_math_scores_text_and_messages_alike(completion, answer, score):
    assert math_reward(completions=[completion, [assistant(completion)]], answer=[answer] * 2) == [score] * 2


@pytest.mark.skipif(not GSM8K.exists(), reason="GSM8K is not beside the checkout.")
def test_math_accepts_every_gsm8k_answer_and_rejects_those_off_by_one():
    solutions = [json.loads(line)["answer"] for line in GSM8K.read_text().splitlines()]
    numbers = [int(solution.rpartition("####")[2].replace(",", "")) for solution in solutions]
    assert set(math_reward(solutions, solutions)) == {1}
    without_last_line = [solution.rpartition("####")[0] for solution in solutions]
    assert sum(math_reward(without_last_line, solutions)) > 0.97 * len(solutions)
    for form in ("So it is {}.", "\\boxed{{{:,}}}", "${} in all"):
        for off in (0, 1, -1):
            assert set(math_reward([form.format(number + off) for number in numbers], solutions)) == {off == 0}


def test_a_tower_of_powers_off_the_main_thread_is_a_counted_time_out():
    logged = {}
    with ThreadPoolExecutor() as threads:
        completions = [r"\boxed{9^{9^{9^9}}}", r"\boxed{\frac{6}{2}}"]
        assert threads.submit(math_reward, completions, [3, 3], logged.__setitem__).result(60) == [0, 1]
    assert logged == {"math_timeouts": 0.5}


def test_exact_match_format_and_length_score_plain_text():
    texts = ["<think>a</think> b", "b", "<think>a</think>", "a</think>b</think>b"]
    assert exact_match_reward(texts, ["b"] * 4) == [1, 1, 0, 1]
    assert format_reward(texts) == [1, 0, 0, 0]
    assert length_reward([[1], [1] * 4], STATE) == [-0.25, -1]


def test_each_failure_is_counted_and_costs_only_its_own_group():
    sound = [["-1", "none"], ["1", "2"], ["3", "4"], ["5", "6"]]
    warnings = []
    groups = [*sound, ["nan", "2"], ["1", "raise"], ["hang", "3"], ["exit", "4"]]
    config = EnvConfig(rewards=[f"{REWARDS}:moody"], timeout_seconds=1.5, num_workers=2)
    with scoring(config, warnings.append) as score:
        scores = score([{"completions": group} for group in groups], STATE)
        np.testing.assert_equal(scores.total, [[-1, np.nan], [1, 2], [3, 4], [5, 6], [np.nan, 2], *[[np.nan] * 2] * 3])
        assert scores.failures == 7
        assert "failed on 7 of 16" in warnings[0]
        with pytest.raises(RunError, match=r"(?s)Traceback.*ZeroDivisionError"):
            for _ in range(3):
                score([{"completions": ["raise", "raise", "1"]}], STATE)


def test_an_async_function_written_for_trl_is_weighted_with_another():
    lists = {"prompts": ["p"] * 2, "completions": [[assistant("a")], [assistant("b")]], "answer": ["b"] * 2}
    with scoring(EnvConfig(rewards=[f"{REWARDS}:as_for_trl", "exact_match"], reward_weights=[1, 10]), print) as score:
        scores = score([lists], STATE)
    assert scores.total.tolist() == [[7, 18]]
    assert scores.logged == {"asked": [2]}


def test_completion_ids_hold_no_tool_output():
    episode = Episode(Prompt(np.array([1]), "p", {}), 0, 0)
    episode.add_turn(Completion(np.array([2, 3]), np.zeros(2), True), "call")
    episode.add_results([{"name": "halve"}], ["1.5"], [7, 7])
    episode.add_turn(Completion(np.array([4]), np.zeros(1), True), "reply")
    assert [ids.tolist() for ids in reward_arguments([episode])["completion_ids"]] == [[2, 3, 4]]


def test_tool_calls_are_found_and_the_model_reads_of_their_failures():
    reply = '<a>{"name": "halve", "arguments": {"number": 3}}</a> {"name": "halve", "parameters": {"n": 3}} {"x": 1}'
    with ProcessPool(EnvConfig(tools=[f"{REWARDS}:halve"])) as pool:
        calls = [*calls_in(reply), {"name": "other", "arguments": {}}]
        good, wrong, unknown = pool.run(ToolCaller(pool, max_characters=100).call_all(calls, None))
    assert (good.text, good.is_error) == ("1.5", False)
    assert wrong.is_error
    assert "TypeError" in wrong.text
    assert "There are: halve" in unknown.text
