"""Multi-turn episodes on CPU: against TRL, while they wait, and with long tool output."""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np

from benchmarks import agent_tasks, workloads
from benchmarks.measure import TRAIN, Measured, measure
from benchmarks.speed import median_seconds, peers_of, print_result
from nemo_rl_lite.driver.tracking import lines
from nemo_rl_lite.environments.definition import Definition

PROMPTS = 2
GROUP_SIZE = 8
TURNS = 3
MAX_NEW_TOKENS = 40
MAX_LENGTH = 768
TOOL_OUTPUT_TOKENS = 3000
WAITING_STEPS = {
    "warm-up": (0.0, False),
    "no waiting": (0.0, False),
    "0.5 s on each turn": (0.5, False),
    "and one of 5 s": (0.5, True),
}


def train(folder: Path, settings: Mapping[str, Any]) -> tuple[Measured, list[dict[str, Any]]]:
    """Returns the command's time and memory, and its metrics."""
    common = {"output_dir": folder, "cluster.device": "cpu", "checkpointing.enabled": "false", "data.shuffle": "false"}
    measured = measure([*TRAIN, *(f"{key}={value}" for key, value in (common | dict(settings)).items())])
    return measured, list(lines.read(folder / lines.METRICS))


def save_rows(file: Path, rows: Iterable[dict[str, Any]]) -> Path:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def teach_the_task(folder: Path, task: str) -> Path:
    """Returns SmolLM2-135M after SFT on demonstrations, with a chat template whose calls TRL can read."""
    chooser = random.Random(0)
    tools = Definition(task, f"{agent_tasks.__file__}:{task}", {}).tool_schemas
    conversations = (agent_tasks.directory_demonstration(agent_tasks.directory_row(chooser)) for _ in range(48))
    rows = save_rows(folder / "demonstrations.jsonl", ({"messages": one, "tools": tools} for one in conversations))
    settings = {
        "algorithm": "sft",
        "model": "smollm2-135m",
        "data.train.data_path": rows,
        "policy.tokenizer.chat_template": Path(find_spec("trl").origin).parent / "chat_templates/qwen2_5.jinja",
        "policy.train_global_batch_size": 2,
        "policy.optimizer.lr": 2e-4,
        "policy.scheduler.lr_decay_style": "linear",
    }
    train(folder / "taught", settings)
    return folder / "taught/hf"


def against_trl(folder: Path, task: str, steps: int) -> None:
    model = teach_the_task(folder, task)
    chooser = random.Random(1)
    rows = save_rows(folder / "rows.jsonl", (agent_tasks.directory_row(chooser) for _ in range(PROMPTS * steps)))
    settings = {
        "policy.model_name": model,
        "policy.max_total_sequence_length": MAX_LENGTH,
        "policy.generation.max_new_tokens": MAX_NEW_TOKENS,
        "policy.sequence_packing.train_mb_tokens": 2048,  # a whole group
        "data.train.data_path": rows,
        "env.environment": f"{agent_tasks.__file__}:{task}",
        "grpo.num_prompts_per_step": PROMPTS,
        "grpo.num_generations_per_prompt": GROUP_SIZE,
        "grpo.max_rollout_turns": TURNS,
    }
    measured, logged = train(folder / "run", settings)
    ours = median(line["time/step"] for line in logged[1:])
    work = _work([line["train/tool_calls"] for line in logged], [line["train/completion_length"] for line in logged])
    print_result("nemo_rl_lite", ours, measured.peak_gb, work)
    for peer in peers_of("cpu"):
        measured = measure(
            [sys.executable, "-m", "benchmarks.peers", "agent", task, str(folder)], os.environ | peer.environment
        )
        result = json.loads(measured.output.splitlines()[-1])
        seconds = median_seconds(measured)
        work = _work(result["calls"], result["tokens"])
        print_result(peer.title, seconds, measured.peak_gb, f"{work}; ratio {seconds / ours:.2f}")


def _work(calls: list[float], tokens: list[float]) -> str:
    return f"{fmean(calls[1:]):.2f} calls and {fmean(tokens[1:]):.1f} sampled tokens in an episode"


def waiting(folder: Path) -> None:
    """The model is tiny, so that its own time hides no waiting."""
    workloads.save_model(replace(workloads.WORKLOADS["cpu"], model="tiny"), folder / "model")
    print("256 episodes of 3 turns          step   first start to last end, without the slow one")
    for environment in ("Waits", "WaitsAsync"):
        notes = [folder / f"{environment}_{step}" for step in range(len(WAITING_STEPS))]
        rows = []
        for place, (seconds, has_slow_episode) in zip(notes, WAITING_STEPS.values(), strict=True):
            place.mkdir()
            rows += [
                {"prompt": "Go.", "seconds": seconds, "folder": str(place), "has_slow_episode": has_slow_episode}
            ] * 32
        settings = {
            "policy.model_name": folder / "model",
            "policy.max_total_sequence_length": 128,
            "policy.generation.max_new_tokens": 4,
            "data.train.data_path": save_rows(folder / "rows.jsonl", rows),
            "env.environment": f"{agent_tasks.__file__}:{environment}",
            "grpo.max_rollout_turns": 3,
        }
        _, logged = train(folder / environment, settings)
        for title, line, place in list(zip(WAITING_STEPS, logged, notes, strict=True))[1:]:
            span = np.loadtxt(place / "end").max() - np.loadtxt(place / "start").min()
            print(f"{environment:11}{title:19}{line['time/step']:6.2f} s {span:6.2f} s", flush=True)


def tool_output(folder: Path, repeats: int) -> None:
    """Times one new token after a long prompt, and after as much tool output that follows a short turn."""
    from nemo_rl_lite.api import Request, open_policy

    workloads.save_model(workloads.WORKLOADS["cpu"], folder / "model")
    text = np.random.default_rng(0).integers(2, 250, TOOL_OUTPUT_TOKENS)
    settings = [f"policy.model_name={folder / 'model'}", "policy.max_total_sequence_length=4096", "cluster.device=cpu"]
    as_prompt = []
    as_tool_output = []
    with open_policy(*settings, f"output_dir={folder / 'run'}") as policy:
        for _ in range(repeats):
            started = time.perf_counter()
            policy.sample([Request(0, text, 1, seed=0)])
            as_prompt.append(time.perf_counter() - started)

            [turn] = policy.sample([Request(0, text[:32], 1, seed=0)])
            started = time.perf_counter()
            policy.sample([Request(0, text[:32], 1, seed=0, history=np.r_[turn.tokens, text])], continues=True)
            as_tool_output.append(time.perf_counter() - started)
    prompt_seconds = median(as_prompt[1:])
    tool_seconds = median(as_tool_output[1:])
    print(
        f"{TOOL_OUTPUT_TOKENS:,} tokens take {prompt_seconds:.2f} s as a prompt and {tool_seconds:.2f} s as tool output"
    )
    print(f"ratio {tool_seconds / prompt_seconds:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["trl", "waiting", "tool-output"])
    parser.add_argument("--task", choices=agent_tasks.TOOL_TASKS, default="Office", help="of `trl`")
    parser.add_argument("--steps", type=int, default=4, help="of `trl` and `tool-output`; the first is a warm-up")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if arguments.benchmark == "trl":
            against_trl(folder, arguments.task, arguments.steps)
        elif arguments.benchmark == "waiting":
            waiting(folder)
        else:
            tool_output(folder, arguments.steps)


if __name__ == "__main__":
    main()
