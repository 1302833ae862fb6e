"""verl's `compute_score` functions, which score one sample, as rewards that score a group."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from nemo_rl_lite.rewards import functions
from nemo_rl_lite.rewards.text import Completion

GIVEN = ("data_source", "solution_str", "ground_truth", "extra_info")
GIVEN_AS_LISTS = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
"""What verl's batch reward manager passes."""


def is_compute_score(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters
    return "completions" not in parameters and ("solution_str" in parameters or "solution_strs" in parameters)


def as_reward(compute_score: Callable[..., Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    """Returns a function in TRL's convention, which is async if `compute_score` is."""
    takes_lists = "solution_strs" in inspect.signature(compute_score).parameters

    def results_of(completions: Sequence[Completion], columns: dict[str, Any]) -> list[Any]:
        samples = [_sample(completion, columns) for completion in completions]
        if takes_lists:
            calls = [dict(zip(GIVEN_AS_LISTS, map(list, zip(*samples, strict=True)), strict=True))]
        else:
            calls = [dict(zip(GIVEN, sample, strict=True)) for sample in samples]
        return [compute_score(**functions.accepted(compute_score, call) | dict(kwargs)) for call in calls]

    def reward(completions: Sequence[Completion], answer: Any = None, **given: Any) -> list[Any]:
        results = results_of(completions, given | {"answer": answer})
        return _scores(results[0] if takes_lists else results, given)

    async def async_reward(completions: Sequence[Completion], answer: Any = None, **given: Any) -> list[Any]:
        results = await asyncio.gather(*results_of(completions, given | {"answer": answer}))
        return _scores(results[0] if takes_lists else results, given)

    return async_reward if functions.is_async(compute_score) else reward


def _sample(completion: Completion, columns: dict[str, Any]) -> tuple[Any, ...]:
    """Returns the values of `GIVEN`. A group has one row, so each column's first entry serves."""

    def column(name: str) -> Any:
        return (columns.get(name) or [None])[0]

    if not isinstance(completion, str):
        completion = "\n".join(turn["content"] for turn in completion if turn["role"] == "assistant")
    reward_model = column("reward_model")
    has_own_truth = isinstance(reward_model, dict) and "ground_truth" in reward_model
    ground_truth = reward_model["ground_truth"] if has_own_truth else column("answer")
    return column("data_source"), completion, ground_truth, dict(column("extra_info") or {})


def _scores(results: Sequence[Any], hooks: dict[str, Any]) -> list[Any]:
    """A result may be a dict, whose entries beside `score` are logged."""
    details = [result if isinstance(result, Mapping) else {"score": result} for result in results]
    for name in dict.fromkeys(name for detail in details for name in detail if name != "score"):
        values = [detail.get(name) for detail in details]
        hooks["log_extra"](name, values)
        for value in values:
            if isinstance(value, Real):
                hooks["log_metric"](name, value)
    return [detail["score"] for detail in details]
