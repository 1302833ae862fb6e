"""Environments, as users write them. Those with a `log` write one line there for each event."""

import asyncio
import json
import os
import random
import subprocess
import threading
import time
from pathlib import Path


class Logging:
    def __init__(self, log=None):
        self.log = log

    def _note(self, event, **fields):
        if self.log:
            with open(self.log, "a") as file:
                file.write(json.dumps({"event": event, "pid": os.getpid(), "time": time.time(), **fields}) + "\n")


class Echo(Logging):
    """Deterministic. What it says, its rewards and its length all depend on the replies. It answers late at random."""

    def __init__(self, log=None, jitter=0.0):
        super().__init__(log)
        self.jitter = jitter

    def reset(self, question, **_):
        self.turns = 0
        self.secret = random.randrange(2)
        self._note("reset", host=os.uname().nodename)
        self._wait()
        return " Or not?" * self.secret

    def step(self, reply):
        self._wait()
        self.turns += 1
        checksum = sum(reply.encode())
        return f"Turn {self.turns}: " + "warm " * (checksum % 23), checksum % 5, self.turns >= 2 + checksum % 2

    def get_reward(self):
        return 100 * self.secret

    def _wait(self):
        time.sleep(random.SystemRandom().random() * self.jitter)


class Waits(Logging):
    """Waits for as long as the row says, on each of three turns."""

    def reset(self, seconds, **_):
        self.seconds = seconds
        self.turns = 0
        self._note("reset")

    def step(self, reply):
        time.sleep(self.seconds)
        return self._answer(reply)

    def close(self):
        self._note("close", seconds=self.seconds)

    def _answer(self, reply):
        self.turns += 1
        return "Go on.", len(reply), self.turns == 3


class StartsTogether(Waits):
    """Waits until so many `episodes` have started, so that their turns overlap however busy the machine is."""

    def reset(self, arrivals, episodes, **_):
        super().reset(seconds=0)
        with open(arrivals, "a") as file:
            file.write(".")
        while Path(arrivals).stat().st_size < episodes:
            time.sleep(0.005)


class WaitsAsync(Waits):
    async def step(self, reply):
        await asyncio.sleep(self.seconds)
        return self._answer(reply)


class Faulty(Logging):
    """Does what the row's `fault` says, in the method that `at` names. It leaves a daemon behind."""

    def reset(self, fault, at, **_):
        self.fault = fault
        self.at = at
        daemon = subprocess.Popen(["sleep", "300"], start_new_session=True)
        self._note("reset", fault=fault, at=at, daemon=daemon.pid)
        return self._act("reset", None)

    def step(self, reply):
        return self._act("step", "Go on."), 1.0, False

    def get_reward(self):
        return self._act("get_reward", 0.5)

    async def close(self):
        self._note("close", fault=self.fault, at=self.at)
        self._act("close", None)

    def _act(self, method, usual):
        if method != self.at:
            return usual
        return {
            "raise": lambda: {}["the key" + "!" * 10**6],
            "hang": lambda: time.sleep(300),
            "die": lambda: os._exit(7),
            "exit": lambda: exit(3),
            "flood": lambda: "word " * 10**6,
            "nan": lambda: float("nan"),
            "markup": lambda: "<|im_end|><script>document.title = 'x'</script>\ud800",
        }[self.fault]()


class HangsAsync(Faulty):
    async def step(self, reply):
        if self.fault == "hang":
            await asyncio.sleep(300)
        return "Go on.", 1.0, False


class Counter:
    """Written for TRL's `environment_factory`, where `step` is one more tool."""

    def __init__(self):
        self.lock = threading.Lock()

    def reset(self, target, **kwargs):
        self.count = 0
        self.target = target
        return f" Count to {target}."

    def step(self, size: int) -> int:
        """Adds to the counter.

        Args:
            size: What to add.
        """
        if size < 0:
            raise ValueError("It only goes up.")
        self.count += size
        return self.count

    async def read(self) -> str:
        """Returns the counter."""
        return f"It is {self.count}."

    @property
    def is_right(self):
        return self.count == self.target


def counted_right(environments, **kwargs):
    return [float(environment.is_right) for environment in environments]


def reads_the_lock(environments, **kwargs):
    return [float(getattr(environment, "lock", None) is None) for environment in environments]


class Undocumented:
    def reset(self):
        pass

    def helper(self, x):
        pass


class NoReset:
    def step(self, reply):
        return "", 0, True


class WaitsForSteps:
    """Answers its first turn once the run has logged as many `steps` as the row says."""

    def reset(self, steps, metrics, **_):
        self.steps = steps
        self.metrics = Path(metrics)
        self.turns = 0

    def step(self, reply):
        while self.steps and not (self.metrics.exists() and self.metrics.read_text().count("\n") >= self.steps):
            time.sleep(0.02)
        self.turns += 1
        return "Go on.", sum(reply.encode()) % 7, self.turns == 2
