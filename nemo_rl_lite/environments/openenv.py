"""`env.environment=openenv`: each episode is one session on an OpenEnv server."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any

from openenv.core import GenericEnvClient

from nemo_rl_lite.errors import UserError
from nemo_rl_lite.replies import parse

CAPACITY_WAITS = (0.1, 0.5, 2.0)
"""A server frees a session's place a moment after its client has gone."""


class OpenEnv:
    """The model's reply is the action, and the server's observation is the next user turn."""

    def __init__(
        self,
        base_url: str,
        action_field: str | None = None,
        observation_field: str | None = None,
        reset_columns: Sequence[str] = ("seed",),
    ) -> None:
        """Without the two fields, the model writes whole actions as JSON, and reads whole observations as JSON."""
        self._base_url = base_url
        self._action_field = action_field
        self._observation_field = observation_field
        self._reset_columns = reset_columns
        self._client: Any = None

    @staticmethod
    def _check(base_url: str, reset_columns: Sequence[str] = (), **_: Any) -> None:
        if not str(base_url).startswith(("http://", "https://", "ws://", "wss://")):
            raise UserError("Its base_url must be a server's address, such as http://localhost:8000.")
        if isinstance(reset_columns, str):
            raise UserError(f"Its reset_columns must be a list, such as [{reset_columns}].")

    async def reset(self, **row: Any) -> str:
        arguments = {name: row[name] for name in self._reset_columns if name in row}
        for wait in CAPACITY_WAITS:
            # env.timeout_seconds is the limit that counts.
            self._client = GenericEnvClient(self._base_url, connect_timeout_s=3600, message_timeout_s=3600)
            try:
                return self._text_of(await self._client.reset(**arguments))
            except RuntimeError as error:
                if "CAPACITY_REACHED" not in str(error):
                    raise
            await self._client.close()
            await asyncio.sleep(wait)
        raise RuntimeError("The server has no free session. Set env.max_concurrency to its max_concurrent_envs.")

    async def step(self, reply: str) -> tuple[str, float | None, bool]:
        """An action that the server does not accept is the model's mistake, which it is told of."""
        answer = parse(reply).answer
        action = {self._action_field: answer} if self._action_field else _json_object(answer)
        if action is None:
            return "Error: Reply with one JSON object.", 0.0, False
        try:
            result = await self._client.step(action)
        except RuntimeError as error:
            if "VALIDATION_ERROR" not in str(error):
                raise
            return "Error: That is no valid action.", 0.0, False
        return self._text_of(result), result.reward, result.done

    async def close(self) -> None:
        if self._client:
            await self._client.close()

    def _text_of(self, result: Any) -> str:
        shown = {name: value for name, value in result.observation.items() if name != "metadata"}
        if self._observation_field:
            if self._observation_field not in shown:
                raise KeyError(f"The observation has no {self._observation_field!r}, only {list(shown)}.")
            shown = shown[self._observation_field]
        return shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)


def _json_object(text: str) -> dict[str, Any] | None:
    """Returns the object in a reply, which may have words or a code fence around it."""
    try:
        return json.loads(text[text.index("{") : text.rindex("}") + 1])
    except (ValueError, RecursionError):
        return None
