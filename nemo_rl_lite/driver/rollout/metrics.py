"""What is logged of rollouts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

import numpy as np

from nemo_rl_lite.algorithms.advantages import has_signal
from nemo_rl_lite.driver.rollout.runner import Episode, Rollouts
from nemo_rl_lite.replies import parse
from nemo_rl_lite.rewards.text import text_of


def rollout_metrics(batches: Sequence[Rollouts], prefix: str, is_mix: bool = False) -> dict[str, float]:
    episodes = [episode for batch in batches for group in batch.groups for episode in group]
    totals, lengths = np.concatenate([batch.scores.total for batch in batches]), [sum(one.sampled) for one in episodes]
    metrics = {
        "reward": _mean(totals),
        "completion_length": fmean(lengths),
        "truncated_share": fmean(episode.truncated for episode in episodes),
        "entropy": -sum(sum(episode.logprobs) for episode in episodes) / sum(lengths),
        "reward_failures": sum(batch.scores.failures for batch in batches),
        "reward_retries": sum(batch.scores.retries for batch in batches),
        "unscored_samples": int(np.isnan(totals).sum()),
    }
    if totals.shape[1] > 1:
        metrics["no_signal_share"] = fmean(not has_signal(group) for group in totals)
    if batches[0].has_tools:
        metrics["tool_calls"] = fmean(sum(turn["role"] == "tool" for turn in one.messages) for one in episodes)
        metrics["tool_failures"] = sum(episode.failed_calls for episode in episodes)
        metrics["tool_results_with_markers"] = sum(episode.results_with_markers for episode in episodes)
    logged: dict[str, list[float]] = defaultdict(list)
    for batch in batches:
        for name, scores in batch.scores.by_name.items():
            logged[f"rewards/{name}"] += scores.ravel().tolist()
        for name, values in batch.scores.logged.items():
            logged[f"logged/{name}"] += values
    for episode, total, length in zip(episodes, totals.ravel(), lengths, strict=True):
        if is_mix or episode.prompt.names_its_source:
            logged[f"sources/{episode.prompt.source}/reward"].append(total)
            logged[f"sources/{episode.prompt.source}/completion_length"].append(length)
    metrics |= {name: _mean(np.array(values)) for name, values in logged.items()}
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def sample_lines(
    batch: Rollouts, count: int, split: str = "train", advantages: Mapping[int, np.ndarray] | None = None
) -> list[dict[str, Any]]:
    """The first samples of the first groups, four of each, so that good and bad stand side by side.

    `advantages` are those of the groups that were trained on, by their places in the batch.
    """
    places = sorted(np.ndindex(batch.scores.total.shape), key=lambda place: (place[1] // 4, place))[:count]
    return [{"split": split} | _line(batch, group, at, (advantages or {}).get(group)) for group, at in places]


def _line(batch: Rollouts, group: int, at: int, advantages: np.ndarray | None) -> dict[str, Any]:
    episode, scores = batch.groups[group][at], batch.scores
    line = {
        "source": episode.prompt.source,
        "row": episode.prompt.row,
        "prompt": episode.prompt.content,
        "completion": episode.messages if batch.has_tools else episode.completion,
        "answer": episode.prompt.columns.get("answer"),
        "reward": scores.total[group, at],
        "rewards": {name: of_one[group, at] for name, of_one in scores.by_name.items()},
        "advantage": None if advantages is None else advantages[at],
    }
    if (group, at) in scores.errors:
        line["error"] = scores.errors[group, at]
    if extras := scores.extras.get((group, at)):
        line["extras"] = extras
    return line | _parsed(episode, batch)


def _parsed(episode: Episode, batch: Rollouts) -> dict[str, Any]:
    """The last turn as the rewards read it, if there is more to it than an answer."""
    reply = parse(text_of(episode.messages), batch.tools)
    return {"parsed": asdict(reply)} if reply.reasoning is not None or reply.tool_calls else {}


def _mean(values: np.ndarray) -> float:
    return np.nan if np.isnan(values).all() else float(np.nanmean(values))
