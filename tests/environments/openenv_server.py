"""A real OpenEnv server on the listening socket that it inherits: `openenv_server.py DESCRIPTOR SESSIONS`."""

import socket
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Say(Action):
    words: str


class Heard(Observation):
    text: str


class Parrot(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **kwargs):
        self.seed = seed
        self.turns = 0
        return Heard(text=f"Game {seed}.", metadata={"secret": 1})

    def step(self, action, timeout_s=None, **kwargs):
        self.turns += 1
        return Heard(text=f"{self.turns}: {action.words}", reward=self.seed + 0.25, done=self.turns == 2)

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    app = create_fastapi_app(Parrot, Say, Heard, max_concurrent_envs=int(sys.argv[2]))
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([socket.socket(fileno=int(sys.argv[1]))])
