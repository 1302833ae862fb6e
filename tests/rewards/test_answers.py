"""The built-in rewards, on answers as models write them and as datasets hold them."""

import random
import time

import numpy as np
import pytest

from nemo_rl_lite.rewards import dapo_math_reward, exact_match_reward, format_reward, math_reward

# A value as a dataset holds it, the same value as a model may write it, and wrong values that share its fragments.
VALUES = [
    (r"2\sqrt{3}", r"\sqrt{12}", ["3", "2"]),
    ("1024", "2^{10}", ["10", "2"]),
    (r"3\pi", r"3 \pi", ["3"]),
    (r"\frac{1}{2}", "0.5", ["2", "5"]),
    ("-0.5", r"-\frac{1}{2}", ["0.5", "2"]),
    (r"\frac{\sqrt{2}}{2}", r"\frac{1}{\sqrt{2}}", ["2", r"\sqrt{2}"]),
    ("(1, 2)", "(1,2)", ["2", "(2, 1)"]),
    ("[0, 5)", "[0,5)", ["5", "[0, 5]"]),
    ("x^2 + 1", "1 + x^2", ["1", "2"]),
    ("1, 2", "2, 1", ["1", "2"]),
    ("1300", "1,300", ["300", "1"]),
    ("3 + 4i", "4i + 3", ["4", "3"]),
    (r"1.5 \times 10^{3}", "1500", ["3", "500"]),
    (r"90^\circ", "90", ["0"]),
    ("5", "x = 5", ["-5"]),
    ("y = 2x + 1", "y = 1 + 2x", ["1"]),
    (r"25\%", r"25\%", ["5"]),
    (r"\dfrac{7}{3}", "7/3", ["3", "7"]),
]
ENDINGS = [
    "So it is $\\boxed{{{}}}$.",
    "The final answer is ${}$. I hope it is correct.",
    "Answer: ${}$",
    "**Answer:** \\({}\\)",
    "**Final Answer**\n\\[\n{}\n\\]",
    "Answer: {}",
    "The answer is {}.",
    "<answer>{}</answer>",
    "We therefore get $${}$$",
    "This leaves {}.",
]


def score(reply, answer):
    return math_reward([reply], [answer])[0]


@pytest.mark.parametrize(("answer", "written", "wrong"), VALUES)
def test_the_whole_final_answer_is_compared_and_never_a_fragment(answer, written, wrong):
    for ending in ENDINGS:
        reply = "First 6 * 7 = 42, which is $40 + 2$.\n" + ending.format(written)
        assert score(reply, answer) == 1, reply
        assert [score(reply, other) for other in wrong] == [0] * len(wrong), reply


def test_math_is_right_wherever_trl_is():
    from trl.rewards.accuracy_rewards import _grade

    rng = random.Random(0)
    graded_rightly_by_trl = 0
    for _ in range(150):
        (answer, written, _), (_, other, _) = rng.sample(VALUES, 2)
        is_right = rng.random() < 0.7
        reply = rng.choice(ENDINGS).format(written if is_right else other)
        solution = rng.choice(["${}$", "Adding 3 and 4 first, we find $\\boxed{{{}}}$."]).format(answer)
        if _grade(solution, reply)[0] == is_right:
            graded_rightly_by_trl += 1
        assert score(reply, solution) == is_right, (reply, solution)
    assert graded_rightly_by_trl > 50  # or the cases are not ones that it takes


@pytest.mark.parametrize(
    ("reply", "answer", "wanted"),
    [
        ("Answer: **1,300**", "1300", 1),
        ("She pays $5 for one and $10 for two", "10", 1),
        ("She makes 9 * $2 = $18 a day.", "18", 1),
        ("It costs $3 + $4 = $7", "7", 1),
        ("In 2020, 18 people came.", "18", 1),
        ("So 3 + 4 = 7, 7 * 2 = 14.", "14", 1),
        ("Answer: 16 - 3 = 13 are left.\n13 * 2 = 26", "26", 1),
        ("Answer: Let us add 3 and 4 to get 7", "7", 1),
        ("Answer: 18\nExplanation: 9 eggs at 2 each", "18", 1),
        ("The answer is 18 because of the 9 eggs", "18", 1),
        ("#### Step 2\nThat makes 18.", "18", 1),
        ("So 5 is the value of $x$.", "5", 1),
        ("It is 12.5%", "12.5", 1),
        ("It is 18! Well done", "18", 1),
        ("2*sqrt(3)", r"\sqrt{12}", 1),
        ("It is 2√3", "3", 0),
        ("It is 2√3", r"2\sqrt3", 1),
        ("2**10", "1024", 1),
        ("It is 1e-5", 0.00001, 1),
        ("It is 1 1/2 cups", "1.5", 1),
        ("So x = 1 or x = 2.", "1, 2", 1),
        ("So x = 1 or x = 2.", "2", 0),
        (r"$\boxed{1}$ and $\boxed{2}$", "2, 1", 1),
        (r"\boxed{17} or \boxed{18}", "18", 0),
        (r"\boxed{17}. No, wait: \boxed{18}", "18", 1),
        (r"\boxed{18", "18", 0),
        (r"\boxed{18 \text{ cm}}", "18", 1),
        (r"\boxed{\text{Yes}}", "yes", 1),
        (r"\boxed{\text{silent}}", "listen", 0),
        ("Of the 4 options, the answer is (B).", "B", 1),
        ("Answer: C", "B", 0),
        ("Answer: true", True, 1),
        (r"\boxed{7}", "see the proof", 0),
        ("4", 4.0, 1),
        ("4", np.int64(4), 1),
        ("4", ["4"], 1),
        ("4", {"style": "rule", "ground_truth": "4"}, 1),
        ("4", "<think>Is it 3?</think>It is 4.", 1),
        ("4", float("nan"), None),
        ("4", [], None),
    ],
)
def test_math_finds_the_final_answer_in_prose_and_compares_it_by_value(reply, answer, wanted):
    assert score(reply, answer) == wanted


@pytest.mark.parametrize(
    "unit", ["(", "$", "1+", "\\(", "\\frac{", "1, ", "<answer>", "answer: ", "9", "\\boxed{", "{"]
)
def test_a_model_that_repeats_itself_is_graded_quickly(unit):
    from nemo_rl_lite.rewards.mathematics import answer_of

    start = time.process_time()
    answer_of(unit * 8000)
    assert time.process_time() - start < 1


def test_reasoning_that_is_cut_off_has_given_no_answer():
    replies = ["<think>I doubt that it is 4", "[THINK]4", "<|channel|>analysis<|message|>4", "<think>3?</think>4"]
    for reward in (math_reward, exact_match_reward):
        assert reward(replies, ["4"] * 4) == [0, 0, 0, 1]
    assert format_reward(replies) == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("reply", "answer", "wanted"),
    [
        ("4", 4.0, 1),
        ("4", "4.0", 1),
        ("4.5", 4.0, 0),
        ("true", True, 1),
        ("1", True, 0),
        ("true", 1, 0),
        ("7", "007", 0),
        ("[1,2]", [1, 2], 1),
        ("1", [1, 2], 0),
        ("NYC", ["New York", "NYC"], 1),
        ("Lima", {"ground_truth": {"target": ["Lima"]}}, 1),
        ('{"b": 1, "a": 2}', {"a": 2, "b": 1}, 1),
        ('<tool_call>{"name": "f", "arguments": {"a":1}}</tool_call>', '{"name": "f", "arguments": {"a": 1}}', 1),
        ('{"name": "f", "arguments": {"a": 2}}', '{"name": "f", "arguments": {"a": 1}}', 0),
        ("", "", None),
        ("nan", float("nan"), None),
    ],
)
def test_exact_match_compares_answers_of_any_type_by_meaning(reply, answer, wanted):
    assert exact_match_reward([reply], [answer]) == [wanted]


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        ("Answer: 3\nNo.\nanswer : $1,234$ dollars.", "1234", 1),
        (r"Answer: x = \boxed{\frac12}", r"\frac{1}{2}", 1),
        (r"Answer: 90^\circ", 90, 1),
        ("Answer: 0.5", r"\frac{1}{2}", 0),
        (r"\boxed{7}", "7", 0),
        ("Answer: 7\n" + "and so on " * 30, "7", 0),
        ("Answer: 7", "", None),
    ],
)
def test_dapos_grader_compares_the_spelling_of_a_last_line(completion, answer, score):
    assert dapo_math_reward([completion], [answer]) == [score]
