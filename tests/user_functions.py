"""Rewards and tools, as users write them."""

import asyncio
import os
import time
from pathlib import Path


def even_share(completion_ids, **_):
    return [sum(token % 2 == 0 for token in tokens) / len(tokens) for tokens in completion_ids]


def needs_level(completions, level, **_):
    return [float(value) for value in level]


def spread_by_level(level, **_):
    return [at * value for at, value in enumerate(level)]


def held(completion_ids, trainer_state, **_):
    """`even_share`, which stands still in step 3 for as long as the file that HOLD names is there."""
    if "HOLD" in os.environ:
        Path(os.environ["HOLD"]).with_name(f"scored_on_{os.uname().nodename}").touch()
    while trainer_state.global_step == 2 and os.path.exists(os.environ.get("HOLD", "")):
        time.sleep(0.05)
    return even_share(completion_ids)


def right_or_failed(completions, **_):
    return [float("nan"), *[1.0] * (len(completions) - 1)]


def broken(completions, **_):
    raise KeyError("the grader's key")


def moody(completions, **_):
    """Does what each completion says."""
    actions = {
        "raise": lambda: 1 / 0,
        "hang": lambda: time.sleep(60),
        "exit": lambda: os._exit(3),
        "none": lambda: None,
    }
    return [actions.get(text, lambda text=text: float(text))() for text in completions]


async def as_for_trl(prompts, completions, answer, trainer_state, log_metric, **kwargs):
    await asyncio.sleep(0)
    log_metric("asked", len(prompts))
    return [
        trainer_state.global_step + (one[0]["content"] == right) for one, right in zip(completions, answer, strict=True)
    ]


def halve(number: int) -> float:
    """Halves a number.

    Args:
        number: Any number.
    """
    return number / 2


def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    """As for verl."""
    is_right = solution_str.endswith(ground_truth)
    return {"score": is_right + bonus + extra_info["level"], "acc": is_right, "pred": f"{data_source}: {solution_str}"}


async def compute_score_async(solution_str, ground_truth):
    return float(solution_str.endswith(ground_truth))


def compute_score_batched(data_sources, solution_strs, ground_truths, extra_infos):
    return [len(solution_strs) * (text == truth) for text, truth in zip(solution_strs, ground_truths, strict=True)]


def longer_than(completions, limit, **_):
    return [float(len(completion) > limit) for completion in completions]


class LongerThan:
    def __init__(self, limit):
        self.limit = limit

    async def __call__(self, completions, **_):
        return longer_than(completions, self.limit)


async def slow_judge(completions, **_):
    """Scores how many of its calls were in flight. Its first completion may say what else to do."""
    slow_judge.in_flight += 1
    most = slow_judge.in_flight
    try:
        await asyncio.sleep(60 if completions[0] == "hang" else 0.5)
    finally:
        slow_judge.in_flight -= 1
    if completions[0] == "exit":
        os._exit(3)
    return [most] * len(completions)


slow_judge.in_flight = 0


def down_from_step_2(completion_ids, trainer_state, outage, **_):
    """`even_share`, which fails after the first step for as long as the file `outage` is there."""
    if trainer_state.global_step and os.path.exists(outage):
        raise ConnectionError("The judge is down.")
    return even_share(completion_ids)
