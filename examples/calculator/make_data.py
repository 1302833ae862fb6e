"""Writes multiplications that are too hard for a small model: demonstrations for SFT, and problems for GRPO.

Only one demonstration in three calls the calculator, so GRPO has something left to teach.
"""

import json
import random
from itertools import product
from pathlib import Path
from typing import Any

from tool import calculate
from transformers.utils import get_json_schema

FOLDER = Path("outputs/calculator-data")


def make_demonstration(expression: str, uses_tool: bool) -> dict[str, Any]:
    """Returns a conversation for SFT, which answers correctly with or without the calculator."""
    result = str(calculate(expression))
    messages: list[dict[str, Any]] = [{"role": "user", "content": f"What is {expression}?"}]
    if uses_tool:
        tool_call = {"name": "calculate", "arguments": {"expression": expression}}
        messages.append({"role": "assistant", "tool_calls": [tool_call]})
        messages.append({"role": "tool", "content": result})
    messages.append({"role": "assistant", "content": f"It is {result}."})
    return {"messages": messages, "tools": [get_json_schema(calculate)]}


def make_problem(expression: str) -> dict[str, Any]:
    """Returns a prompt for GRPO, with the answer that the reward checks."""
    return {"question": f"What is {expression}?", "answer": calculate(expression)}


def write_split(name: str, rows: list[dict[str, Any]]) -> None:
    with (FOLDER / f"{name}.jsonl").open("w") as file:
        for row in rows:
            print(json.dumps(row), file=file)


def main() -> None:
    all_factors = list(product(range(101, 1000), range(11, 100)))
    factors = random.Random(0).sample(all_factors, 640)
    expressions = [f"{left} * {right}" for left, right in factors]

    demonstrations = []
    for index, expression in enumerate(expressions[:240]):
        demonstrations.append(make_demonstration(expression, uses_tool=index % 3 == 0))

    FOLDER.mkdir(parents=True, exist_ok=True)
    write_split("demonstrations", demonstrations)
    write_split("train", [make_problem(expression) for expression in expressions[240:576]])
    write_split("validation", [make_problem(expression) for expression in expressions[576:]])


if __name__ == "__main__":
    main()
