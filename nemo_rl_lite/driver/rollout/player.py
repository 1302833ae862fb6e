"""Plays one episode: the model's turns, and between them the tools' results or the environment's answer."""

from itertools import count
from typing import Any, Protocol

from nemo_rl_lite.data.prompt import Prompt
from nemo_rl_lite.data.tokenization.completions import CompletionReader
from nemo_rl_lite.data.tokenization.observations import ObservationWriter
from nemo_rl_lite.driver.rollout.episode import Ending, Episode
from nemo_rl_lite.driver.rollout.open_environment import EpisodeFailed, OpenEnvironment
from nemo_rl_lite.driver.rollout.tool_caller import ToolCaller
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.types import Completion
from nemo_rl_lite.rewards.calls import Observation


class Turns(Protocol):
    """Where the model's turns come from."""

    async def sample(self, episode: Episode, max_new_tokens: int) -> tuple[Completion, str]: ...

    def end(self, episode: Episode) -> None: ...


class Player:
    """Serves one batch. A row with no environment takes the same path, with any tools of `env.tools`."""

    def __init__(
        self,
        plan: Plan,
        reader: CompletionReader,
        writer: ObservationWriter,
        tools: ToolCaller,
        turns: Turns,
        max_turns: int,
    ) -> None:
        self._plan = plan
        self._max_turns = max_turns
        self._reader = reader
        self._writer = writer
        self._tools = tools
        self._turns = turns
        self._openings: dict[tuple[int, str], tuple[Prompt, int]] = {}
        """By group and by what `reset` returned: the prompt, and a number for the episodes that share it."""
        self._new_groups = count(-1, -1)

    async def play(self, episode: Episode, environment: OpenEnvironment | None, makes_copy: bool) -> None:
        transcript = episode.transcript
        try:
            if environment:
                await self._reset(episode, environment)
            try:
                await self._take_turns(episode, environment)
            finally:
                self._turns.end(episode)
            if environment and "get_reward" in environment.definition.hooks:
                transcript.final_reward = await environment.get_reward()
            if environment and makes_copy:
                episode.environment_copy = await environment.copy()
        except EpisodeFailed as failure:
            transcript.error = str(failure)
            transcript.ending = Ending.FAILED

    async def fill_in(self, episode: Episode) -> None:
        """Samples one token for an episode that failed before its first turn, as a batch has no empty places."""
        episode.add_turn(*await self._turns.sample(episode, 1))
        episode.transcript.messages.clear()
        episode.transcript.truncated = False
        self._turns.end(episode)

    async def _reset(self, episode: Episode, environment: OpenEnvironment) -> None:
        assert episode.prompt.start
        opening = await environment.reset(episode.prompt.start["row"], episode.seed)
        key = (episode.group, opening.text)
        if opening.text and key not in self._openings:
            try:
                self._openings[key] = self._writer.with_opening(episode.prompt, opening.text), next(self._new_groups)
            except UserError as error:
                raise EpisodeFailed(f"reset:\n{error}") from None
        prompt, group = self._openings.get(key, (episode.prompt, episode.group))
        if len(prompt.tokens) >= self._plan.max_length or opening.length > len(opening.text):
            limit = f"policy.max_total_sequence_length={self._plan.max_length}"
            raise EpisodeFailed(f"reset:\nIt returned {opening.length:,} characters, which leave no room in {limit}.")
        if not opening.text and not _has_text(prompt):
            raise EpisodeFailed("reset:\nIt returned no text, and the row has no prompt either.")
        episode.start_from(prompt, group)
        self._count_markers(episode, [opening])

    async def _take_turns(self, episode: Episode, environment: OpenEnvironment | None) -> None:
        transcript = episode.transcript
        answers_replies = environment is not None and "step" in environment.definition.hooks
        while not transcript.ending:
            limit = min(self._plan.max_new_tokens, self._room(episode))
            completion, text = await self._turns.sample(episode, limit)
            episode.add_turn(completion, text)
            calls = self._calls_in(episode, text, environment)
            if calls:
                await self._answer_calls(episode, calls, environment)
            elif environment and answers_replies:
                await self._answer_reply(episode, text, environment)
            else:
                transcript.ending = Ending.DONE

    def _calls_in(self, episode: Episode, text: str, environment: OpenEnvironment | None) -> list[dict[str, Any]]:
        """A turn that was cut off calls nothing."""
        if not self._tools.names(environment) or episode.last_token not in self._reader.tokenizer.stop_token_ids:
            return []
        return self._reader.calls(text, episode.prompt.tools)

    async def _answer_calls(
        self, episode: Episode, calls: list[dict[str, Any]], environment: OpenEnvironment | None
    ) -> None:
        if len(episode.turns) == self._max_turns:
            episode.transcript.ending = Ending.OUT_OF_TURNS
            return
        results = await self._tools.call_all(calls, environment)
        episode.transcript.failed_calls += sum(result.is_error for result in results)
        self._count_markers(episode, results)
        texts = [result.text for result in results]
        named_texts = [(call["name"], text) for call, text in zip(calls, texts, strict=True)]
        tokens = self._writer.after_calls(episode.prompt, named_texts)
        if self._fits(episode, tokens, results):
            episode.add_results(calls, texts, tokens)

    async def _answer_reply(self, episode: Episode, reply: str, environment: OpenEnvironment) -> None:
        transcript = episode.transcript
        observation, reward, done = await environment.step(reply)
        transcript.step_rewards[len(episode.turns)] = reward
        if done or len(episode.turns) == self._max_turns:
            transcript.ending = Ending.DONE if done else Ending.OUT_OF_TURNS
            transcript.keep_unseen(observation.text, observation.length)
            return
        self._count_markers(episode, [observation])
        tokens = self._writer.after_reply(episode.prompt, episode.last_token, observation.text)
        if self._fits(episode, tokens, [observation]):
            episode.add_observation(observation.text, tokens)

    def _fits(self, episode: Episode, tokens: list[int], observations: list[Observation]) -> bool:
        """If the text leaves the model no room to reply, the episode ends without it, and is scored as it stands."""
        is_whole = all(len(observation.text) == observation.length for observation in observations)
        if is_whole and len(tokens) < self._room(episode):
            return True
        transcript = episode.transcript
        transcript.truncated = True
        transcript.ending = Ending.OUT_OF_ROOM
        longest = max(observations, key=lambda observation: observation.length)
        transcript.keep_unseen(longest.text, longest.length)
        return False

    def _count_markers(self, episode: Episode, observations: list[Observation]) -> None:
        episode.transcript.results_with_markers += sum(self._writer.quotes_a_token(one.text) for one in observations)

    def _room(self, episode: Episode) -> int:
        return self._plan.max_length - episode.length


def _has_text(prompt: Prompt) -> bool:
    assert prompt.start
    rendered = prompt.start["rendered"]
    if isinstance(prompt.content, str) or rendered["system"] or rendered["history"]:
        return True
    return any(message["content"] for message in prompt.content)
