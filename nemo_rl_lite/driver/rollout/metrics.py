"""What is logged of rollouts."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

import numpy as np

from nemo_rl_lite.algorithms.advantages import has_signal
from nemo_rl_lite.data.prompt import Prompt
from nemo_rl_lite.driver.rollout.episode import Ending, Transcript
from nemo_rl_lite.driver.rollout.runner import Rollouts
from nemo_rl_lite.driver.rollout.scores import brief
from nemo_rl_lite.replies import parse
from nemo_rl_lite.rewards.text import text_of

LOGGED_PER_GROUP = 4
"""So that good and bad samples of one prompt stand side by side."""
OF_REWARDS = ("reward", "reward_failures", "reward_retries", "unscored_samples", "no_signal_share")


def rollout_metrics(
    sampled: Sequence[Rollouts], prefix: str, is_mix: bool, has_rewards: bool = True
) -> dict[str, float]:
    transcripts = [transcript for rollouts in sampled for group in rollouts.groups for transcript in group]
    rewards = np.concatenate([rollouts.rewards for rollouts in sampled])
    lengths = np.concatenate([rollouts.batch.trained_lengths for rollouts in sampled]).tolist()
    logprob_sum = sum(rollouts.batch.token_values["sampler_logprobs"].sum(dtype=float) for rollouts in sampled)
    metrics = {
        "reward": _mean(rewards),
        "completion_length": fmean(lengths),
        "truncated_share": fmean(transcript.truncated for transcript in transcripts),
        "entropy": -float(logprob_sum) / sum(lengths),
        "reward_failures": sum(rollouts.scores.failures for rollouts in sampled),
        "reward_retries": sum(rollouts.scores.retries for rollouts in sampled),
        "unscored_samples": int(np.isnan(rewards).sum()),
    }
    if rewards.shape[1] > 1:
        metrics["no_signal_share"] = fmean(not has_signal(group) for group in rewards)
    if sampled[0].has_turns:
        metrics |= _episode_metrics(transcripts)
        metrics["tool_results_with_markers"] = sum(transcript.results_with_markers for transcript in transcripts)
    if sampled[0].has_tools:
        results = [message for item in transcripts for message in item.messages if message["role"] == "tool"]
        metrics["tool_calls"] = len(results) / len(transcripts)
        metrics["tool_failures"] = sum(transcript.failed_calls for transcript in transcripts)

    averaged: dict[str, list[float]] = defaultdict(list)
    for rollouts in sampled:
        for name, scores in rollouts.scores.by_name.items():
            averaged[f"rewards/{name}"] += scores.ravel().tolist()
        for name, values in rollouts.scores.logged.items():
            averaged[f"logged/{name}"] += values
    by_environment: dict[str, list[Transcript]] = defaultdict(list)
    for transcript, reward, length in zip(transcripts, rewards.ravel(), lengths, strict=True):
        source = reported_source(transcript.prompt, is_mix)
        if source is not None:
            averaged[f"sources/{source}/reward"].append(reward)
            averaged[f"sources/{source}/completion_length"].append(length)
        environment = transcript.prompt.environment
        if environment and sampled[0].names_environments:
            by_environment[environment].append(transcript)
            averaged[f"environments/{environment}/reward"].append(reward)
            averaged[f"environments/{environment}/completion_length"].append(length)
    metrics |= {name: _mean(np.array(values)) for name, values in averaged.items()}
    for environment, its_own in by_environment.items():
        metrics |= {f"environments/{environment}/{name}": value for name, value in _episode_metrics(its_own).items()}
    if not has_rewards:
        metrics = {name: value for name, value in metrics.items() if name.rpartition("/")[2] not in OF_REWARDS}
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def _episode_metrics(transcripts: Sequence[Transcript]) -> dict[str, float]:
    endings = Counter(transcript.ending for transcript in transcripts)
    return {
        "turns": fmean(transcript.turns for transcript in transcripts),
        "out_of_turns_share": endings[Ending.OUT_OF_TURNS] / len(transcripts),
        "overlong_observations": endings[Ending.OUT_OF_ROOM],
        "environment_failures": endings[Ending.FAILED],
    }


def reported_source(prompt: Prompt, is_mix: bool) -> str | None:
    """Returns the source under which a prompt's metrics are also given, if the data has several."""
    return prompt.source if is_mix or prompt.names_its_source else None


def sample_lines(
    rollouts: Rollouts, count: int, split: str, advantages: Mapping[int, np.ndarray] | None = None
) -> list[dict[str, Any]]:
    """Returns lines for `samples.jsonl`: the first samples of the first groups. `advantages` go by group index."""
    places = sorted(np.ndindex(rollouts.rewards.shape), key=lambda place: (place[1] // LOGGED_PER_GROUP, place))
    advantages = advantages or {}
    return [{"split": split} | _line(rollouts, group, index, advantages.get(group)) for group, index in places[:count]]


def _line(rollouts: Rollouts, group: int, index: int, advantages: np.ndarray | None) -> dict[str, Any]:
    transcript = rollouts.groups[group][index]
    scores = rollouts.scores
    line = {
        "source": transcript.prompt.source,
        "row": transcript.prompt.row,
        "prompt": transcript.prompt.content,
        "completion": transcript.messages if rollouts.has_turns else transcript.completion,
        "answer": transcript.prompt.columns.get("answer"),
        "reward": scores.total[group, index],
        "rewards": {name: values[group, index] for name, values in scores.by_name.items()},
        "advantage": None if advantages is None else advantages[index],
    }
    if rollouts.has_turns:
        line |= _episode_fields(transcript)
    if (group, index) in scores.errors:
        line["error"] = scores.errors[group, index]
    if scores.extras.get((group, index)):
        line["extras"] = scores.extras[group, index]
    reply = parse(text_of(transcript.messages), transcript.prompt.tools or rollouts.tool_schemas)
    if reply.reasoning is not None or reply.tool_calls:  # there is more to the last turn than an answer
        line["parsed"] = asdict(reply)
    return line


def _episode_fields(transcript: Transcript) -> dict[str, Any]:
    fields = {
        "environment": transcript.prompt.environment,
        "ending": str(transcript.ending),
        "step_rewards": [transcript.step_rewards.get(turn) for turn in range(1, transcript.turns + 1)],
        "unseen": transcript.unseen,
        "error": transcript.error and brief(transcript.error),
    }
    if not transcript.step_rewards:
        del fields["step_rewards"]
    return {name: value for name, value in fields.items() if value}


def _mean(values: np.ndarray) -> float:
    return np.nan if np.isnan(values).all() else float(np.nanmean(values))
