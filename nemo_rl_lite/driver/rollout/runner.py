"""Turns a batch of prompts into scored samples."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nemo_rl_lite.config.scorer import REWARD_MODEL
from nemo_rl_lite.data.prompt import Prompt
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.driver.rollout.colocated_turns import ColocatedTurns
from nemo_rl_lite.driver.rollout.episode import Episode, Transcript, to_batch
from nemo_rl_lite.driver.rollout.group_player import GroupPlayer
from nemo_rl_lite.driver.rollout.process_pool import ProcessPool
from nemo_rl_lite.driver.rollout.reward_model import RewardModel
from nemo_rl_lite.driver.rollout.scores import ScoredGroup, ScoreKeeper, Scores
from nemo_rl_lite.driver.step_metrics import StepMetrics
from nemo_rl_lite.driver.tracking.console import warn
from nemo_rl_lite.environments.definition import definitions_of
from nemo_rl_lite.protocol.batch import Batch
from nemo_rl_lite.protocol.types import SamplingParams
from nemo_rl_lite.rewards.calls import TrainerState


@dataclass(frozen=True)
class Rollouts:
    """The scored samples of a batch of prompts. Each prompt has a group of the same size."""

    batch: Batch
    """The tokens, group after group."""
    groups: list[list[Transcript]]
    scores: Scores
    has_tools: bool
    has_turns: bool
    """Whether episodes have an environment, or may have several turns."""
    names_environments: bool
    tool_schemas: Sequence[dict[str, Any]] = ()

    @property
    def rewards(self) -> np.ndarray:
        """The total rewards as [groups, samples], with NaN for a sample that has no score."""
        return self.scores.total

    @property
    def completion_lengths(self) -> np.ndarray:
        """The numbers of sampled tokens, as [groups, samples]."""
        return self.batch.trained_lengths.reshape(self.rewards.shape)

    @cached_property
    def truncated(self) -> np.ndarray:
        """Whether each sample ended at a length limit, as [groups, samples]."""
        return np.array([[transcript.truncated for transcript in group] for group in self.groups])

    def batch_of(self, groups: Sequence[int]) -> Batch:
        """Returns the samples of the groups with these indices."""
        indices = np.arange(len(self.batch)).reshape(self.rewards.shape)
        return self.batch.select(indices[list(groups)].ravel())


class RolloutRunner:
    """Turns prompts into `Rollouts`."""

    def __init__(self, policy: Policy, pool: ProcessPool) -> None:
        plan = policy.plan
        assert plan.settings.rollout
        max_turns = plan.settings.rollout.max_rollout_turns
        self.policy = policy
        self.max_completion_length = min(plan.max_new_tokens * max_turns, plan.max_length - 1)
        self._pool = pool
        self._groups = GroupPlayer(plan, policy.tokenizer, pool, max_turns)
        self._score_keeper = ScoreKeeper(pool.config, warn)
        self._reward_model = RewardModel(policy.scorers[REWARD_MODEL]) if REWARD_MODEL in policy.scorers else None
        self._has_turns = max_turns > 1 or bool(pool.config.environment)
        self._has_tools = bool(pool.config.tools) or any(one.tool_names for one in definitions_of(pool.config).values())

    def run(
        self,
        prompts: Sequence[Prompt],
        group_size: int,
        seed_key: Sequence[int],
        progress: dict[str, float],
        metrics: StepMetrics | None = None,
        split: str = "train",
    ) -> Rollouts:
        """`seed_key` and the run's seed decide the samples. `progress` goes to the rewards' `trainer_state`."""
        metrics = metrics or StepMetrics(self.policy.plan.model)
        rollouts = self._play(self._episodes(prompts, group_size, seed_key), progress, metrics, split)
        metrics.count_forward(rollouts.batch)
        return rollouts

    def _play(
        self, groups: list[list[Episode]], progress: dict[str, float], metrics: StepMetrics, split: str
    ) -> Rollouts:
        started = time.perf_counter()
        turns = ColocatedTurns(self.policy, self._groups.reader, self._pool, is_interactive=self._has_turns)
        scored = turns.serve(self._groups.play(groups, turns, self._trainer_state(progress)), self._distribution(split))
        rollouts = self._rollouts(groups, scored, split)
        self._add_times(metrics, started, turns.sampling_seconds)
        return rollouts

    def close(self) -> None:
        """Ends any batch that is under way. Here none outlives `run`."""

    def _episodes(self, prompts: Sequence[Prompt], group_size: int, seed_key: Sequence[int]) -> list[list[Episode]]:
        generator = np.random.default_rng([self.policy.plan.settings.seed, *seed_key])
        seeds = generator.integers(2**63, size=(len(prompts), group_size))
        return [
            [Episode(prompt, group, seed) for seed in seeds[group].tolist()] for group, prompt in enumerate(prompts)
        ]

    def _distribution(self, split: str) -> SamplingParams:
        return self.policy.sampling_distribution if split == "train" else self.policy.validation_distribution

    def _trainer_state(self, progress: dict[str, float]) -> TrainerState:
        return TrainerState(**progress, max_completion_length=self.max_completion_length)

    def _rollouts(self, groups: list[list[Episode]], scored: list[ScoredGroup], split: str) -> Rollouts:
        if self._reward_model:
            scored = self._reward_model.add_to(scored)
        scores = self._score_keeper.add_up(scored, split)
        batch = to_batch([episode for group in groups for episode in group])
        transcripts = [group.transcripts for group in scored]
        names_environments = self._pool.config.names_environments
        schemas = self._groups.reader.tools
        return Rollouts(batch, transcripts, scores, self._has_tools, self._has_turns, names_environments, schemas)

    def _add_times(self, metrics: StepMetrics, started: float, sampling_seconds: float) -> None:
        """The phases overlap, so tools and rewards get only the time that the replicas spent waiting for them."""
        playing_seconds = self._groups.last_episode_end - started
        metrics.add_time("sampling", sampling_seconds if self._has_turns else playing_seconds)
        if self._has_turns:
            metrics.add_time("tools", max(0.0, playing_seconds - sampling_seconds))
        metrics.add_time("rewards", time.perf_counter() - self._groups.last_episode_end)
