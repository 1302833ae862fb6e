"""Runs the tool calls of one turn."""

from typing import Any

from nemo_rl_lite.driver.rollout.open_environment import OpenEnvironment
from nemo_rl_lite.driver.rollout.process_pool import CALL_ERRORS, ProcessPool
from nemo_rl_lite.driver.rollout.tasks import all_of
from nemo_rl_lite.rewards import calls, functions
from nemo_rl_lite.rewards.calls import Observation
from nemo_rl_lite.user_code.messages import ProcessLost


class ToolCaller:
    """The functions of `env.tools` run side by side. An environment's methods share its state, so they take turns."""

    def __init__(self, pool: ProcessPool, max_characters: int) -> None:
        self._pool = pool
        self._max_characters = max_characters
        self._functions = {functions.short_name(name): name for name in pool.config.tools}
        self._async_functions = {name for name in pool.config.tools if functions.is_async(functions.load(name))}

    def names(self, environment: OpenEnvironment | None) -> list[str]:
        return [*self._functions, *(environment.definition.tool_names if environment else ())]

    async def call_all(self, turn: list[dict[str, Any]], environment: OpenEnvironment | None) -> list[Observation]:
        """Returns each call's result or error."""
        if environment and any(call["name"] in environment.definition.tool_names for call in turn):
            return [await self._call(call, environment) for call in turn]
        return await all_of([self._call(call, environment) for call in turn])

    async def _call(self, call: dict[str, Any], environment: OpenEnvironment | None) -> Observation:
        names = self.names(environment)
        if call["name"] not in names:
            return Observation.of_error(f"There is no such tool. There are: {', '.join(names)}.")
        if environment and call["name"] not in self._functions:
            return await environment.call_tool(call["name"], call["arguments"])
        try:
            return await self._call_function(self._functions[call["name"]], call["arguments"])
        except CALL_ERRORS as error:
            return Observation.of_error(self._pool.explain(error))

    async def _call_function(self, name: str, arguments: dict[str, Any]) -> Observation:
        call = (calls.call_tool, name, arguments, self._max_characters)
        if name in self._async_functions:
            try:
                return await self._pool.call_async(name, *call)
            except ProcessLost:
                pass  # another episode's call may be to blame, so this one gets a process to itself
        async with self._pool.worker() as process:
            return await process.call_or_end(*call, timeout=self._pool.config.timeout_seconds)
