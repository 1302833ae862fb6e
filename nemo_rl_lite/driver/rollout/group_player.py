"""Plays a batch of episodes side by side. None waits for another, and each group is scored as soon as it ends."""

import time
from collections.abc import Sequence
from contextlib import AsyncExitStack

from nemo_rl_lite.data.tokenization.completions import CompletionReader
from nemo_rl_lite.data.tokenization.observations import ObservationWriter
from nemo_rl_lite.data.tokenization.tokenizer import Tokenizer
from nemo_rl_lite.driver.rollout.episode import Episode, reward_arguments
from nemo_rl_lite.driver.rollout.open_environment import opened
from nemo_rl_lite.driver.rollout.player import Player, Turns
from nemo_rl_lite.driver.rollout.process_pool import ProcessPool
from nemo_rl_lite.driver.rollout.reward_caller import RewardCaller
from nemo_rl_lite.driver.rollout.scores import ScoredGroup
from nemo_rl_lite.driver.rollout.tasks import all_of
from nemo_rl_lite.driver.rollout.tool_caller import ToolCaller
from nemo_rl_lite.environments.definition import definitions_of
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.rewards.calls import TrainerState

MAX_CHARACTERS_PER_TOKEN = 32
"""A longer text than this allows is taken not to fit, and only its start leaves the process that made it."""


class GroupPlayer:
    """Plays and scores groups, on the pool's loop."""

    def __init__(self, plan: Plan, tokenizer: Tokenizer, pool: ProcessPool, max_turns: int) -> None:
        self.reader = CompletionReader(tokenizer)
        self.last_episode_end = 0.0
        """By `time.perf_counter`."""
        self._plan = plan
        self._pool = pool
        self._max_turns = max_turns
        self._writer = ObservationWriter(tokenizer, plan.max_length, plan.settings.data)
        self._max_characters = plan.max_length * MAX_CHARACTERS_PER_TOKEN
        self._tools = ToolCaller(pool, self._max_characters)
        self._rewards = RewardCaller(pool)
        self._definitions = definitions_of(pool.config)

    async def play(self, groups: Sequence[list[Episode]], turns: Turns, state: TrainerState) -> list[ScoredGroup]:
        self._rewards.start_batch()
        player = Player(self._plan, self.reader, self._writer, self._tools, turns, self._max_turns)
        return await all_of([self._play_group(group, player, state) for group in groups])

    async def _play_group(self, group: list[Episode], player: Player, state: TrainerState) -> ScoredGroup:
        async with AsyncExitStack() as until_scored:
            await all_of([self._play_episode(episode, player, until_scored) for episode in group])
            sound = [episode for episode in group if not episode.transcript.error]
            calls = await self._rewards.score(reward_arguments(sound), state) if sound else []
        return ScoredGroup([episode.transcript for episode in group], calls)

    async def _play_episode(self, episode: Episode, player: Player, until_scored: AsyncExitStack) -> None:
        definition = self._definitions.get(episode.prompt.environment or "")
        if not definition:
            await player.play(episode, None, makes_copy=False)
        elif self._rewards.needs_environments:  # a reward may read files that `close` removes
            opening = opened(definition, self._pool, episode.transcript, self._max_characters)
            await player.play(episode, await until_scored.enter_async_context(opening), makes_copy=True)
        else:
            async with opened(definition, self._pool, episode.transcript, self._max_characters) as environment:
                await player.play(episode, environment, makes_copy=False)
        if not episode.turns:
            await player.fill_in(episode)
        self.last_episode_end = time.perf_counter()
