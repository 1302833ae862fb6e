"""A scored batch as a file in a checkpoint: NumPy's `.npz`, with all that is not an array in one JSON text."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from nemo_rl_lite.data.prompt import Prompt
from nemo_rl_lite.driver.rollout.episode import Ending, Transcript
from nemo_rl_lite.driver.rollout.runner import Rollouts
from nemo_rl_lite.driver.rollout.scores import Scores
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.protocol.batch import Batch
from nemo_rl_lite.protocol.types import Routing
from nemo_rl_lite.storage.plain import plain

FORMAT = 1
COLUMNS = ("tokens", "mask", "starts", "lengths", "trained_lengths", "prompt_lengths")


def file_of(checkpoint: Path, number: int) -> Path:
    return checkpoint / "rollouts" / f"batch_{number}.npz"


def write(rollouts: Rollouts, file: Path) -> None:
    batch = rollouts.batch
    arrays: dict[str, Any] = {name: getattr(batch, name) for name in COLUMNS}
    arrays |= {f"values.{name}": column for name, column in batch.token_values.items()}
    for index, (group, routing) in enumerate(zip(batch.groups, batch.routings, strict=True)):
        if routing:
            arrays[f"routing.prompt.{group}"] = routing.prompt
            arrays[f"routing.completion.{index}"] = routing.completion
    described = {
        "format": FORMAT,
        "batch": {"groups": batch.groups, "values": list(batch.token_values)},
        "transcripts": [[_transcript_as_json(transcript) for transcript in group] for group in rollouts.groups],
        "scores": _scores_as_json(rollouts.scores),
        "others": _fields(rollouts, but=("batch", "groups", "scores")),
    }
    file.parent.mkdir(exist_ok=True)
    np.savez(file, json=np.frombuffer(json.dumps(described, default=plain).encode(), np.uint8), **arrays)


def read(file: Path) -> Rollouts:
    with np.load(file) as stored:
        arrays = dict(stored)
    described = json.loads(arrays["json"].tobytes())
    if described["format"] > FORMAT:
        raise UserError(f"{file} has format {described['format']}, and this release reads up to {FORMAT}. Upgrade.")
    groups = described["batch"]["groups"]
    routings: list[Routing | None] = [None] * len(groups)
    for index, group in enumerate(groups):
        if f"routing.completion.{index}" in arrays:
            routings[index] = Routing(arrays[f"routing.prompt.{group}"], arrays[f"routing.completion.{index}"])
    values = {name: arrays[f"values.{name}"] for name in described["batch"]["values"]}
    batch = Batch(token_values=values, groups=groups, routings=routings, **{name: arrays[name] for name in COLUMNS})
    prompts = (sample.tokens[: sample.prompt_length] for sample in batch.to_samples())
    transcripts = [[_transcript(one, next(prompts)) for one in group] for group in described["transcripts"]]
    return Rollouts(batch, transcripts, _scores(described["scores"]), **described["others"])


def _transcript_as_json(transcript: Transcript) -> dict[str, Any]:
    return _fields(transcript) | {"prompt": _fields(transcript.prompt, but=("tokens",))}


def _transcript(stored: dict[str, Any], prompt_tokens: np.ndarray) -> Transcript:
    typed: dict[str, Any] = {
        "prompt": Prompt(prompt_tokens, **stored["prompt"]),
        "ending": Ending(stored["ending"]),
        "step_rewards": {int(turn): reward for turn, reward in stored["step_rewards"].items()},
    }
    return Transcript(**stored | typed)


def _scores_as_json(scores: Scores) -> dict[str, Any]:
    """Python's JSON keeps a NaN, which here means no score."""
    return _fields(scores) | {
        "total": scores.total.tolist(),
        "by_name": {name: values.tolist() for name, values in scores.by_name.items()},
        "extras": list(scores.extras.items()),
        "errors": list(scores.errors.items()),
    }


def _scores(stored: dict[str, Any]) -> Scores:
    typed: dict[str, Any] = {
        "total": np.array(stored["total"]),
        "by_name": {name: np.array(values) for name, values in stored["by_name"].items()},
        "extras": {tuple(place): extras for place, extras in stored["extras"]},
        "errors": {tuple(place): error for place, error in stored["errors"]},
    }
    return Scores(**stored | typed)


def _fields(value: Any, but: tuple[str, ...] = ()) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value) if field.name not in but}
