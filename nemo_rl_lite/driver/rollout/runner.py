"""Samples each prompt's group, turn by turn if it calls tools, and scores it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, islice
from typing import Any

import numpy as np

from nemo_rl_lite.data.prompt import Prompt
from nemo_rl_lite.data.tokenization.completions import CompletionReader
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.driver.rollout.episode import Episode, Transcript, reward_arguments, to_batch
from nemo_rl_lite.driver.rollout.reward_pool import RewardPool, Scores, TrainerState
from nemo_rl_lite.driver.step_metrics import StepMetrics
from nemo_rl_lite.protocol.batch import Batch
from nemo_rl_lite.protocol.types import Completion, Request

DETOKENISE_AT_ONCE = 256
"""The tokenizer takes Python lists, which are ten times as large as the arrays."""


@dataclass(frozen=True)
class Rollouts:
    """The scored samples of a batch of prompts. Each prompt has a group of the same size."""

    batch: Batch
    """The tokens, group after group."""
    groups: list[list[Transcript]]
    scores: Scores
    has_tools: bool
    tool_schemas: Sequence[dict[str, Any]] = ()

    @property
    def rewards(self) -> np.ndarray:
        """The total rewards as [groups, samples], with NaN for a sample that has no score."""
        return self.scores.total

    @property
    def completion_lengths(self) -> np.ndarray:
        """The numbers of sampled tokens, as [groups, samples]."""
        return self.batch.trained_lengths.reshape(self.rewards.shape)

    def batch_of(self, groups: Sequence[int]) -> Batch:
        """Returns the samples of the groups with these indices."""
        indices = np.arange(len(self.batch)).reshape(self.rewards.shape)
        return self.batch.select(indices[list(groups)].ravel())


class RolloutRunner:
    """Turns prompts into `Rollouts`."""

    def __init__(self, policy: Policy, reward_pool: RewardPool) -> None:
        plan = policy.plan
        assert plan.settings.rollout
        self.policy = policy
        self.reward_pool = reward_pool
        self.reader = CompletionReader(policy.tokenizer)
        self.max_turns = plan.settings.rollout.max_rollout_turns
        self.max_completion_length = min(plan.max_new_tokens * self.max_turns, plan.max_length - 1)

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
        plan = self.policy.plan
        metrics = metrics or StepMetrics(plan.model)
        seeds = np.random.default_rng([plan.settings.seed, *seed_key]).integers(2**63, size=(len(prompts), group_size))
        groups = [
            [Episode(prompt, group, seed) for seed in seeds[group].tolist()] for group, prompt in enumerate(prompts)
        ]
        episodes = [episode for group in groups for episode in group]
        self._play(episodes, metrics)

        state = TrainerState(**progress, max_completion_length=self.max_completion_length)
        with metrics.timed("rewards"):
            scores = self.reward_pool.score([reward_arguments(group) for group in groups], state, split)
        batch = to_batch(episodes)
        metrics.count_forward(batch)
        transcripts = [[episode.transcript for episode in group] for group in groups]
        return Rollouts(batch, transcripts, scores, has_tools=self.max_turns > 1, tool_schemas=self.reader.tools)

    def _play(self, episodes: list[Episode], metrics: StepMetrics) -> None:
        for turn in range(1, self.max_turns + 1):
            with metrics.timed("sampling"):
                completions = self._sample_turn(episodes, continues=turn > 1)
                self._add_turns(episodes, completions)
            if turn == self.max_turns:
                return
            with metrics.timed("tools"):
                episodes = self._answer_calls(episodes)
            if not episodes:
                return

    def _room(self, episode: Episode) -> int:
        return self.policy.plan.max_length - episode.length

    def _sample_turn(self, episodes: list[Episode], continues: bool) -> list[Completion]:
        policy = self.policy
        requests = []
        for episode in episodes:
            limit = min(policy.plan.max_new_tokens, self._room(episode))
            requests.append(Request(episode.group, episode.prompt.tokens, limit, episode.seed, episode.history))
        return policy.generation.sample(requests, policy.sampling_distribution, policy.stops, continues)

    def _add_turns(self, episodes: list[Episode], completions: list[Completion]) -> None:
        for chunk in batched(zip(episodes, completions, strict=True), DETOKENISE_AT_ONCE):
            contexts = [episode.tokens for episode, _ in chunk]
            texts = self._detokenise([completion for _, completion in chunk], contexts)
            for (episode, completion), text in zip(chunk, texts, strict=True):
                episode.add_turn(completion, text)

    def _detokenise(self, completions: list[Completion], contexts: list[np.ndarray]) -> list[str]:
        return self.reader.texts([completion.tokens.tolist() for completion in completions], contexts)

    def _answer_calls(self, episodes: list[Episode]) -> list[Episode]:
        """Returns the episodes that have called a tool, and have room to reply to its result."""
        callers = []
        for episode in episodes:
            if int(episode.turns[-1].tokens[-1]) in self.policy.tokenizer.stop_token_ids:
                calls = self.reader.calls(episode.transcript.messages[-1]["content"])
                if calls:
                    callers.append((episode, calls))
        results = iter(self.reward_pool.call_tools([call for _, calls in callers for call in calls]))

        continuing = []
        for episode, calls in callers:
            texts, failed = zip(*islice(results, len(calls)), strict=True)
            named_results = [(call["name"], text) for call, text in zip(calls, texts, strict=True)]
            tokens, with_markers = self.reader.after_calls(named_results)
            transcript = episode.transcript
            transcript.failed_calls += sum(failed)
            transcript.results_with_markers += with_markers
            transcript.truncated = len(tokens) >= self._room(episode)
            if not transcript.truncated:
                episode.add_results(calls, texts, tokens)
                continuing.append(episode)
        return continuing
