"""The environments of the benchmarks. Other processes import them from here."""

import asyncio
import random
import time
from pathlib import Path
from typing import Any

NAMES = ("Ada", "Ben", "Cy", "Dee", "Eli", "Fay", "Gus", "Hal")
TOWNS = ("Oslo", "Lima", "Rome", "Bern", "Cairo", "Delhi")


class Directory:
    """Written for TRL's `environment_factory`. The question takes two look-ups, one after the other, and a reply."""

    def reset(self, person: str, boss: str, town: str, **_: Any) -> None:
        self.records = {
            person: f"{person} joined the sales team four years ago, works from home, and reports to {boss}.",
            boss: f"{boss} has led the sales team since last spring, travels often, and lives in {town}.",
        }

    def look_up(self, name: str) -> str:
        """Returns what is known of a person.

        Args:
            name: The person's first name.
        """
        return self.records.get(name, "Nobody has that name.")

    def get_reward(self) -> float:
        """Random, so that no group is skipped for lack of an advantage."""
        return random.random()


class Office(Directory):
    """The same task, with two tools that it does not need. As is usual for an agent, its prompt is mostly tools."""

    def book_room(self, room: str, day: str) -> str:
        """Books a meeting room.

        Args:
            room: The room's name.
            day: The day of the week.
        """
        return f"{room} is booked for {day}."

    def send_note(self, name: str, text: str) -> str:
        """Sends a short note to a colleague.

        Args:
            name: The person's first name.
            text: What the note says.
        """
        return f"{name} has your note of {len(text)} characters."


TOOL_TASKS = {"Directory": Directory, "Office": Office}


def directory_row(chooser: random.Random) -> dict[str, Any]:
    person, boss = chooser.sample(NAMES, 2)
    question = {"role": "user", "content": f"Where does the boss of {person} live?"}
    return {"prompt": [question], "person": person, "boss": boss, "town": chooser.choice(TOWNS)}


def directory_demonstration(row: dict[str, Any]) -> list[dict[str, Any]]:
    directory = Directory()
    directory.reset(**row)
    messages = list(row["prompt"])
    for name in (row["person"], row["boss"]):
        call = {"type": "function", "function": {"name": "look_up", "arguments": {"name": name}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": directory.look_up(name)})
    return [*messages, {"role": "assistant", "content": f"In {row['town']}."}]


class Waits:
    """Blocks for the row's `seconds` on each of three turns, and notes in `folder` when it was done."""

    def reset(self, seconds: float, folder: str, has_slow_episode: bool, **_: Any) -> None:
        self.folder = Path(folder)
        self.is_slow = has_slow_episode and self._is_first()
        self.seconds = seconds * (10 if self.is_slow else 1)
        self.turns = 0
        self._note("start")

    def step(self, reply: str) -> Any:
        time.sleep(self.seconds)
        return self._answer()

    def _answer(self) -> tuple[str, float, bool]:
        self.turns += 1
        if self.turns == 3 and not self.is_slow:
            self._note("end")
        return "Go on.", random.random(), self.turns == 3

    def _is_first(self) -> bool:
        try:
            (self.folder / "slow").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _note(self, event: str) -> None:
        with (self.folder / event).open("a") as file:
            print(time.time(), file=file)


class WaitsAsync(Waits):
    """The same, with an async `step`."""

    async def step(self, reply: str) -> Any:
        await asyncio.sleep(self.seconds)
        return self._answer()


class LongTail:
    """Each of three turns waits for a log-normal time: 1 s at the median, over 7 s one time in 20, and 25 s at most.

    An episode's seed decides its waits, so every run has the same.
    """

    def reset(self, **_: Any) -> None:
        self.turns = 0

    def step(self, reply: str) -> tuple[str, float, bool]:
        time.sleep(min(25, random.lognormvariate(0, 1.2)))
        self.turns += 1
        return "Go on.", random.random(), self.turns == 3
