"""Writes the rows of the guessing game. No word of the validation rows occurs in training."""

import json
import random
from pathlib import Path

FOLDER = Path("outputs/secret-word-data")
WORDS_IN_A_GAME = 4
HELD_OUT_WORDS = 3
"""Of each kind."""
WORDS = {
    "an animal": "dog cat horse tiger rabbit sheep monkey wolf lion cow",
    "a fruit": "apple banana pear grape lemon cherry peach mango melon plum",
    "a color": "red blue green yellow pink brown black purple white gray",
    "a vehicle": "car bus train truck boat bicycle van ship taxi tractor",
    "a drink": "tea coffee milk juice wine soda beer water lemonade cider",
    "a number": "two three four five six seven twelve eight nine ten",
}


def make_row(words_by_kind: dict[str, list[str]], chooser: random.Random) -> dict[str, object]:
    kinds = chooser.sample(sorted(words_by_kind), WORDS_IN_A_GAME)
    words = [chooser.choice(words_by_kind[kind]) for kind in kinds]
    index = chooser.randrange(WORDS_IN_A_GAME)
    hints = [f"It is {kinds[index]}.", f"It is {kinds[index]} that starts with {words[index][0]}."]
    return {"words": words, "secret": words[index], "hints": hints}


def write_split(name: str, count: int, part: slice) -> None:
    words_by_kind = {kind: words.split()[part] for kind, words in WORDS.items()}
    chooser = random.Random(name)
    with (FOLDER / f"{name}.jsonl").open("w") as file:
        for _ in range(count):
            print(json.dumps(make_row(words_by_kind, chooser)), file=file)


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    write_split("train", 512, slice(None, -HELD_OUT_WORDS))
    write_split("validation", 96, slice(-HELD_OUT_WORDS, None))
