"""Writes the quickstart's dataset, in which the model must pick the right one of two numbers.

It also writes the same questions as preference pairs, in which the chosen reply has the right number and the rejected
one has the other. No validation question also appears in the training split.
"""

import json
import random
from itertools import cycle, permutations, product
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent.parent / "configs/data/counting"
NAMES = ["Tom", "Ana", "Wei", "Sam", "Mia", "Raj"]
THINGS = ["apples", "pens", "books", "cats", "coins", "hats", "eggs", "cups"]
COUNTS = range(2, 10)
REPLY_STYLES = ["{count}", "{name} has {count} {things}."]
SPLIT_SIZES = {"train": 400, "validation": 200}


def make_row(name: str, things: tuple[str, str], counts: tuple[int, int], asked: int) -> dict[str, Any]:
    """Returns a question about `things[asked]`, with its answer."""
    question = f"{name} has {counts[0]} {things[0]} and {counts[1]} {things[1]}. How many {things[asked]}?"
    prompt = [
        {"role": "system", "content": "Answer with a number."},
        {"role": "user", "content": question},
    ]
    return {"prompt": prompt, "answer": str(counts[asked])}


def make_pair(name: str, things: tuple[str, str], counts: tuple[int, int], asked: int, style: str) -> dict[str, Any]:
    chosen = style.format(name=name, count=counts[asked], things=things[asked])
    rejected = style.format(name=name, count=counts[1 - asked], things=things[asked])
    return {"prompt": make_row(name, things, counts, asked)["prompt"], "chosen": chosen, "rejected": rejected}


def write(file: Path, rows: list[dict[str, Any]]) -> None:
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    rng = random.Random(0)
    cases = list(product(NAMES, permutations(THINGS, 2), permutations(COUNTS, 2)))
    rng.shuffle(cases)
    for split, size in SPLIT_SIZES.items():
        questions = [(*cases.pop(), rng.randrange(2)) for _ in range(size)]
        write(FOLDER / f"{split}.jsonl", [make_row(*question) for question in questions])
        pairs = [make_pair(*question, style) for question, style in zip(questions, cycle(REPLY_STYLES))]
        write(FOLDER.with_name("counting_pairs") / f"{split}.jsonl", pairs)


if __name__ == "__main__":
    main()
