"""Samples each prompt's group, turn by turn if it calls tools, and scores it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, islice
from typing import Any

import numpy as np

from nemo_rl_lite.data.completions import CompletionReader
from nemo_rl_lite.data.prompt import Prompt
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.driver.rollout.reward_pool import RewardPool, Scores, TrainerState
from nemo_rl_lite.driver.step_metrics import FORWARD, StepMetrics
from nemo_rl_lite.protocol.types import Completion, Request, Routing, Sample


@dataclass
class Episode:
    """All that follows one prompt in one sample. Its tokens stay exactly as sampled; text is only for the rewards."""

    prompt: Prompt
    group: int
    seed: int
    tokens: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    routes: list[float] = field(default_factory=list)
    routing: Routing | None = None
    messages: list[dict[str, Any]] = field(default_factory=list)
    truncated: bool = False
    failed_calls: int = 0
    results_with_markers: int = 0
    """Of its tools' results, those that held what looks like a control token."""

    def add_turn(self, completion: Completion, text: str) -> None:
        self.tokens += completion.tokens.tolist()
        self.sampled += [True] * len(completion.tokens)
        self.logprobs += completion.logprobs.tolist()
        self.routes += completion.routes
        self.routing = completion.routing
        self.messages.append({"role": "assistant", "content": text})
        self.truncated = not completion.stopped

    def add_results(self, calls: list[dict[str, Any]], texts: list[str], tokens: list[int]) -> None:
        self.tokens += tokens
        self.sampled += [False] * len(tokens)
        self.logprobs += [0.0] * len(tokens)
        self.messages[-1]["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        self.messages += [
            {"role": "tool", "name": call["name"], "content": text} for call, text in zip(calls, texts, strict=True)
        ]

    @property
    def completion(self) -> str | list[dict[str, Any]]:
        """As reward functions get it."""
        return self.messages[-1]["content"] if isinstance(self.prompt.content, str) else self.messages

    def as_sample(self, group: int) -> Sample:
        length = len(self.prompt.tokens)
        mask, logprobs = np.r_[np.zeros(length, bool), self.sampled], np.r_[np.zeros(length), self.logprobs]
        values = {"sampler_logprobs": logprobs.astype(np.float32)}
        if self.routes:
            values["sampler_routes"] = np.zeros(len(mask), np.float32)
            values["sampler_routes"][mask] = self.routes
        return Sample(np.r_[self.prompt.tokens, self.tokens], mask, group, length, values, self.routing)


@dataclass(frozen=True)
class Rollouts:
    groups: list[list[Episode]]
    scores: Scores
    has_tools: bool
    tools: Sequence[dict[str, Any]] = ()
    """Their schemas."""


class RolloutRunner:
    def __init__(self, policy: Policy, reward_pool: RewardPool) -> None:
        self.policy, self.reward_pool, plan = policy, reward_pool, policy.plan
        self.reader = CompletionReader(policy.tokenizer)
        self.max_completion_length = min(
            plan.max_new_tokens * plan.settings.grpo.max_rollout_turns, plan.max_length - 1
        )

    def run(
        self,
        prompts: Sequence[Prompt],
        size: int,
        key: Sequence[int],
        progress: dict[str, float],
        outcome: StepMetrics,
        split: str = "train",
    ) -> Rollouts:
        """`key` decides the samples, together with the run's seed. `progress` goes to the rewards' `trainer_state`."""
        seeds = np.random.default_rng([self.policy.plan.settings.seed, *key]).integers(2**63, size=(len(prompts), size))
        groups = [[Episode(one, at, seed) for seed in seeds[at].tolist()] for at, one in enumerate(prompts)]
        episodes = [episode for group in groups for episode in group]
        going, turns = episodes, self.policy.plan.settings.grpo.max_rollout_turns
        for turn in range(1, turns + 1):
            with outcome.timed("sampling"):
                self._take_turn(going, continues=turn > 1)
            if turn < turns:
                with outcome.timed("tools"):
                    if not (going := self._answer_calls(going)):
                        break
        outcome.count_pass([episode.as_sample(episode.group) for episode in episodes], FORWARD)
        state = TrainerState(**progress, max_completion_length=self.max_completion_length)
        with outcome.timed("rewards"):
            scores = self.reward_pool.score([reward_arguments(group) for group in groups], state, split)
        return Rollouts(groups, scores, has_tools=turns > 1, tools=self.reader.tools)

    def room(self, episode: Episode) -> int:
        return self.policy.plan.max_length - len(episode.prompt.tokens) - len(episode.tokens)

    def _take_turn(self, episodes: list[Episode], continues: bool) -> None:
        policy = self.policy
        limits = [min(policy.plan.max_new_tokens, self.room(episode)) for episode in episodes]
        requests = [
            Request(episode.group, episode.prompt.tokens, limit, episode.seed, tuple(episode.tokens))
            for episode, limit in zip(episodes, limits, strict=True)
        ]
        completions = policy.sample(requests, continues=continues)
        contexts = [np.r_[one.prompt.tokens, one.tokens] if one.tokens else one.prompt.tokens for one in episodes]
        texts = self.reader.texts([one.tokens.tolist() for one in completions], contexts)
        for episode, completion, text in zip(episodes, completions, texts, strict=True):
            episode.add_turn(completion, text)

    def _answer_calls(self, episodes: list[Episode]) -> list[Episode]:
        """Returns those that have called a tool, and have room to reply to its result."""
        tokenizer, going = self.policy.tokenizer, []
        ended = [episode for episode in episodes if episode.tokens[-1] in tokenizer.stop_token_ids]
        callers = [
            (episode, calls) for episode in ended if (calls := self.reader.calls(episode.messages[-1]["content"]))
        ]
        results = iter(self.reward_pool.call_tools([call for _, calls in callers for call in calls]))
        for episode, calls in callers:
            texts, failed = zip(*islice(results, len(calls)), strict=True)
            episode.failed_calls += sum(failed)
            named = [(call["name"], text) for call, text in zip(calls, texts, strict=True)]
            tokens, with_markers = self.reader.after_calls(named)
            episode.results_with_markers += with_markers
            episode.truncated = len(tokens) >= self.room(episode)
            if not episode.truncated:
                episode.add_results(calls, list(texts), tokens)
                going.append(episode)
        return going


def reward_arguments(group: list[Episode]) -> dict[str, list[Any]]:
    prompt = group[0].prompt
    return {name: [value] * len(group) for name, value in prompt.columns.items()} | {
        "prompts": [prompt.content] * len(group),
        "completions": [episode.completion for episode in group],
        "completion_ids": [list(compress(episode.tokens, episode.sampled)) for episode in group],
    }
