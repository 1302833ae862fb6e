"""Writes the quickstart's dataset, in which the model must pick the right one of two numbers.

No validation question also appears in the training split.
"""

import json
import random
from itertools import permutations, product
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent.parent / "configs/data/counting"
NAMES = ["Tom", "Ana", "Wei", "Sam", "Mia", "Raj"]
THINGS = ["apples", "pens", "books", "cats", "coins", "hats", "eggs", "cups"]
COUNTS = range(2, 10)
SPLIT_SIZES = {"train": 400, "validation": 200}


def make_row(name: str, things: tuple[str, str], counts: tuple[int, int], asked: int) -> dict[str, Any]:
    """Returns a question about `things[asked]`, with its answer."""
    question = f"{name} has {counts[0]} {things[0]} and {counts[1]} {things[1]}. How many {things[asked]}?"
    prompt = [
        {"role": "system", "content": "Answer with a number."},
        {"role": "user", "content": question},
    ]
    return {"prompt": prompt, "answer": str(counts[asked])}


def main() -> None:
    rng = random.Random(0)
    cases = list(product(NAMES, permutations(THINGS, 2), permutations(COUNTS, 2)))
    rng.shuffle(cases)
    FOLDER.mkdir(exist_ok=True)
    for split, size in SPLIT_SIZES.items():
        with (FOLDER / f"{split}.jsonl").open("w") as file:
            for _ in range(size):
                name, things, counts = cases.pop()
                row = make_row(name, things, counts, asked=rng.randrange(2))
                print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
