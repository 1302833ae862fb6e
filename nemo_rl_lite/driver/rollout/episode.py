"""One sample of a rollout, while it grows turn by turn, and the batch that finished ones make."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from nemo_rl_lite.data.prompt import Prompt
from nemo_rl_lite.environments.copies import Copy
from nemo_rl_lite.protocol.batch import Batch, starts_of
from nemo_rl_lite.protocol.types import Completion
from nemo_rl_lite.rewards.reward import ENVIRONMENTS
from nemo_rl_lite.rewards.text import text_of

MAX_UNSEEN_CHARACTERS = 1000
VERSIONS = "sampler_versions"
"""With samplers apart, the value that has each token's `Completion.versions`."""


class Ending(StrEnum):
    """Why an episode has ended. The values are written to `samples.jsonl`."""

    DONE = "done"
    OUT_OF_TURNS = "out_of_turns"
    OUT_OF_ROOM = "out_of_room"
    """A tool's result or an observation did not fit."""
    FAILED = "failed"


@dataclass
class Transcript:
    """An episode as text, which rewards and logs read. Nothing is trained on it."""

    prompt: Prompt
    messages: list[dict[str, Any]] = field(default_factory=list)
    """All that follows the prompt."""
    ending: Ending | None = None
    truncated: bool = False
    failed_calls: int = 0
    results_with_markers: int = 0
    """The tool results and observations that held what looks like a special token."""
    step_rewards: dict[int, float | None] = field(default_factory=dict)
    """What the environment's `step` gave, by the model's turn, from 1."""
    final_reward: float | None = None
    """What its `get_reward` gave."""
    unseen: str = ""
    """The start of the last observation, to which the model did not get to reply."""
    error: str | None = None
    close_error: str | None = None

    @property
    def completion(self) -> str | list[dict[str, Any]]:
        """The reply as reward functions get it: text for a text prompt, and otherwise messages."""
        return text_of(self.messages) if isinstance(self.prompt.content, str) else self.messages

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)

    @property
    def environment_reward(self) -> float:
        """NaN if the environment failed, or gave no reward at all."""
        given = [reward for reward in (*self.step_rewards.values(), self.final_reward) if reward is not None]
        return sum(given) if given and not self.error else math.nan

    def keep_unseen(self, text: str, length: int) -> None:
        self.unseen = text[:MAX_UNSEEN_CHARACTERS]
        if length > len(self.unseen):
            self.unseen += f"... ({length:,} characters in all)"


class Episode:
    """All that follows one prompt in one sample. Its tokens stay exactly as they were sampled."""

    def __init__(self, prompt: Prompt, group: int, seed: int) -> None:
        self.seed = seed
        self.transcript = Transcript(prompt)
        self.turns: list[Completion] = []
        self.turn_starts: list[int] = []
        self.environment_copy: Copy | None = None
        self.start_from(prompt, group)

    def start_from(self, prompt: Prompt, group: int) -> None:
        """`group` is the same for the episodes that have this very prompt, which is then computed once."""
        self.prompt = self.transcript.prompt = prompt
        self.group = group
        self.length = len(prompt.tokens)
        self.parts = [prompt.tokens]
        """The tokens of the prompt, and then of the turns and of what lies between them."""

    def add_turn(self, completion: Completion, text: str) -> None:
        self.turns.append(completion)
        self.turn_starts.append(self.length)
        self._append(completion.tokens)
        self.transcript.messages.append({"role": "assistant", "content": text})
        self.transcript.truncated = not completion.stopped

    def add_results(self, calls: list[dict[str, Any]], texts: Sequence[str], tokens: list[int]) -> None:
        self._append(np.array(tokens, np.int32))
        messages = self.transcript.messages
        messages[-1]["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        for call, text in zip(calls, texts, strict=True):
            messages.append({"role": "tool", "name": call["name"], "content": text})

    def add_observation(self, text: str, tokens: list[int]) -> None:
        self._append(np.array(tokens, np.int32))
        self.transcript.messages.append({"role": "user", "content": text})

    @property
    def last_token(self) -> int:
        return int(self.turns[-1].tokens[-1])

    @property
    def tokens(self) -> np.ndarray:
        return _joined(self.parts)

    @property
    def history(self) -> Sequence[int] | np.ndarray:
        """The tokens after the prompt."""
        return _joined(self.parts[1:]) if self.turns else ()

    @property
    def sampled_tokens(self) -> np.ndarray:
        return _joined([turn.tokens for turn in self.turns])

    def _append(self, tokens: np.ndarray) -> None:
        self.parts.append(tokens)
        self.length += len(tokens)


def reward_arguments(group: Sequence[Episode]) -> dict[str, list[Any]]:
    """Returns the lists that a reward function takes for one group."""
    prompt = group[0].prompt
    columns = {name: [value] * len(group) for name, value in prompt.columns.items()}
    if prompt.environment:
        columns[ENVIRONMENTS] = [episode.environment_copy for episode in group]
    return columns | {
        "prompts": [episode.prompt.content for episode in group],
        "completions": [episode.transcript.completion for episode in group],
        "completion_ids": [episode.sampled_tokens for episode in group],
    }


def to_batch(episodes: Sequence[Episode]) -> Batch:
    """Returns a batch in which the sampled tokens are trained, with their `sampler_logprobs` as a value."""
    lengths = np.array([episode.length for episode in episodes])
    starts = starts_of(lengths)
    tokens = np.concatenate([part for episode in episodes for part in episode.parts], dtype=np.int32)
    mask = np.zeros(len(tokens), bool)
    values = {"sampler_logprobs": np.zeros(len(tokens), np.float32)}
    if episodes[0].turns[0].routes:
        values["sampler_routes"] = np.zeros(len(tokens), np.float32)
    if episodes[0].turns[0].versions:
        values[VERSIONS] = np.zeros(len(tokens), np.float32)
    for episode, start in zip(episodes, starts.tolist(), strict=True):
        for turn, turn_start in zip(episode.turns, episode.turn_starts, strict=True):
            span = slice(start + turn_start, start + turn_start + len(turn.tokens))
            mask[span] = True
            values["sampler_logprobs"][span] = turn.logprobs
            if turn.routes:
                values["sampler_routes"][span] = turn.routes
            if turn.versions:
                values[VERSIONS][span] = turn.versions
    numbers: dict[int, int] = {}  # the episodes' own depend on the order in which their environments answered
    return Batch(
        tokens=tokens,
        mask=mask,
        token_values=values,
        starts=starts,
        lengths=lengths,
        trained_lengths=np.array([sum(len(turn.tokens) for turn in episode.turns) for episode in episodes]),
        prompt_lengths=np.array([len(episode.prompt.tokens) for episode in episodes]),
        groups=[numbers.setdefault(episode.group, len(numbers)) for episode in episodes],
        routings=[episode.turns[-1].routing for episode in episodes],
    )


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Copies nothing in the usual case of one array."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
