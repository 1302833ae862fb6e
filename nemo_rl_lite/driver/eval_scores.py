"""The scores of an evaluation: gathered prompt by prompt, and then written and shown."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from nemo_rl_lite.driver import pass_rates
from nemo_rl_lite.driver.rollout.episode import Transcript
from nemo_rl_lite.driver.rollout.metrics import reported_source
from nemo_rl_lite.driver.rollout.runner import Rollouts
from nemo_rl_lite.driver.tracking.console import say, warn
from nemo_rl_lite.errors import RunError
from nemo_rl_lite.rewards.mathematics import answer_of
from nemo_rl_lite.rewards.text import parse_completion
from nemo_rl_lite.storage import atomic_files

FORMAT = 1
"""Of eval.json."""


@dataclass(frozen=True)
class EvalOptions:
    """The options of the `eval` command."""

    samples: int = 8
    """For each prompt."""
    rows: int | None = None
    pass_reward: float = 1.0


class EvalScores:
    """pass@k and the majority's vote for each prompt."""

    def __init__(self, options: EvalOptions, is_math: bool, is_mix: bool) -> None:
        self._options = options
        self._is_math = is_math
        self._is_mix = is_mix
        powers_of_two = (2**power for power in range(options.samples.bit_length()))
        self._ks = sorted({options.samples, *powers_of_two})
        self._by_prompt: dict[str, list[float]] = defaultdict(list)
        """Each metric's value for each prompt."""
        self._by_source: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._by_environment: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._rewards: dict[str | None, list[float]] = defaultdict(list)
        """Of the scored samples, by environment."""
        self._scored_by_reward: Counter[str] = Counter()
        self._unscored = 0

    def add(self, rollouts: Rollouts) -> None:
        for name, scores in rollouts.scores.by_name.items():
            self._scored_by_reward[name] += int(np.isfinite(scores).sum())
        self._unscored += int(np.isnan(rollouts.rewards).sum())
        for group, rewards in zip(rollouts.groups, rollouts.rewards, strict=True):
            source = reported_source(group[0].prompt, self._is_mix)
            environment = group[0].prompt.environment
            self._rewards[environment] += rewards[~np.isnan(rewards)].tolist()
            for metric, value in self._metrics_of(group, rewards).items():
                self._by_prompt[metric].append(value)
                if source is not None:
                    self._by_source[source][metric].append(value)
                if environment and rollouts.names_environments:
                    self._by_environment[environment][metric].append(value)

    def report(self, settings: dict[str, Any], dropped_rows: int, folder: Path) -> None:
        """Writes `eval.json`, and shows the same scores."""
        if not self._by_prompt:
            raise RunError(f"No sample got a score. They are in {folder}")
        model = settings["policy"]["model_name"]
        rows = len(self._by_prompt["pass@1"])
        scores = _with_intervals(self._by_prompt)
        sources = {source: _with_intervals(by_prompt) for source, by_prompt in self._by_source.items()}
        environments = {name: _with_intervals(by_prompt) for name, by_prompt in self._by_environment.items()}
        mean_rewards = {name: fmean(rewards) for name, rewards in self._rewards.items() if name and rewards}
        result = {
            "format": FORMAT,
            "model": model,
            "rows": rows,
            "dropped_rows": dropped_rows,
            "samples": self._options.samples,
            "unscored_samples": self._unscored,
            "scores": scores,
            "sources": sources,
            "environments": environments,
            "mean_rewards": mean_rewards,
            "settings": settings,
        }
        atomic_files.write_text(folder / "eval.json", json.dumps(result, indent=2))

        say(f"\n{model} on {rows:,} rows ({dropped_rows:,} dropped), with 95% intervals:")
        _show(scores)
        for source, source_scores in sources.items():
            say(f"\nOf those, {source}:")
            _show(source_scores)
        for name, environment_scores in environments.items():
            say(f"\nOf those, in the environment {name}:")
            _show(environment_scores)
        for name, mean_reward in mean_rewards.items():
            say(f"The mean reward in {name} is {mean_reward:.4g}.")
        for reward, scored in self._scored_by_reward.items():
            if not scored:
                warn(f"The reward {reward} scored no sample, so these figures come from the others alone.")
        if self._unscored:
            warn(
                f"{self._unscored:,} samples got no score, and are left out. "
                "So is each row with fewer than k scores from pass@k."
            )
        say(f"Every sample is in {folder}")

    def _metrics_of(self, group: list[Transcript], rewards: np.ndarray) -> dict[str, float]:
        samples = self._options.samples
        scored = ~np.isnan(rewards)
        passed = (rewards[scored] >= self._options.pass_reward).tolist()
        metrics = {f"pass@{k}": pass_rates.pass_at(k, passed) for k in self._ks if k <= len(passed)}
        if samples > 1 and passed and not group[0].prompt.environment:  # episodes may not be asked the same
            answers = [self._answer_of(transcript) for transcript in compress(group, scored)]
            metrics[f"majority@{samples}"] = pass_rates.majority(answers, passed)
        return metrics

    def _answer_of(self, transcript: Transcript) -> str:
        if self._is_math:
            return answer_of(transcript.completion)
        return parse_completion(transcript.completion).answer


def _with_intervals(by_prompt: Mapping[str, list[float]]) -> dict[str, dict[str, float]]:
    return {metric: pass_rates.with_interval(values) for metric, values in by_prompt.items()}


def _show(scores: Mapping[str, Mapping[str, float]]) -> None:
    for metric, score in scores.items():
        say(f"{metric:14}{score['value']:7.1%}  ({score['low']:.1%} to {score['high']:.1%})")
