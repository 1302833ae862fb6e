"""Runs a benchmark's work in TRL, with its fast settings, or in vLLM alone. Prints one line of JSON."""

import argparse
import json
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from benchmarks import agents
from benchmarks.agent_tasks import TOOL_TASKS
from benchmarks.workloads import WORKLOADS, Workload, random_reward

ON_GPU = torch.cuda.is_available()


class StepTimer(TrainerCallback):
    """A callback that times each step of a TRL trainer."""

    def __init__(self) -> None:
        self._timestamps: list[float] = []

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self._record()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self._record()

    @property
    def seconds(self) -> list[float]:
        return [after - before for before, after in pairwise(self._timestamps)]

    def _record(self) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self._timestamps.append(time.perf_counter())


def training_arguments(folder: Path, steps: int) -> dict[str, Any]:
    return {
        "output_dir": str(folder / "trl"),
        "max_steps": steps,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "logging_steps": 1,
        "use_cpu": not ON_GPU,
        "bf16": ON_GPU,
        "use_liger_kernel": ON_GPU,
        "gradient_checkpointing": False,
    }


def read_dataset(file: Path | str) -> Dataset:
    return Dataset.from_list([json.loads(line) for line in Path(file).read_text().splitlines()])


def run_trl(workload: Workload, folder: Path) -> dict[str, Any]:
    dataset = read_dataset(folder / "rows.jsonl")
    model = str(folder / "model")
    timer = StepTimer()
    samples_per_step = workload.prompts * (workload.group_size or 1)
    arguments = training_arguments(folder, steps=len(dataset) // workload.prompts)
    arguments["per_device_train_batch_size"] = workload.peer_microbatch
    arguments["gradient_accumulation_steps"] = samples_per_step // workload.peer_microbatch
    if workload.is_sft:
        config = SFTConfig(**arguments, model_init_kwargs={"dtype": torch.float32}, max_length=workload.max_length)
        SFTTrainer(model, config, train_dataset=dataset, callbacks=[timer]).train()
    elif workload.reply_tokens:
        config = DPOConfig(**arguments, model_init_kwargs={"dtype": torch.float32}, max_length=workload.max_length)
        DPOTrainer(model, args=config, train_dataset=dataset, callbacks=[timer]).train()
    else:
        config = GRPOConfig(
            **arguments,
            model_init_kwargs={"dtype": torch.bfloat16 if ON_GPU else torch.float32},  # no master weights
            num_generations=workload.group_size,
            max_completion_length=workload.max_new_tokens,
            use_vllm=ON_GPU,
            vllm_gpu_memory_utilization=0.3,
            vllm_max_model_length=workload.max_length,
        )
        GRPOTrainer(model, random_reward, config, dataset, callbacks=[timer]).train()
    return {"seconds": timer.seconds}


def run_vllm(workload: Workload, folder: Path) -> dict[str, Any]:
    from vllm import LLM, SamplingParams

    engine = LLM(str(folder / "model"), max_model_len=workload.max_length, max_num_seqs=512, gpu_memory_utilization=0.7)
    seconds = []
    for step, batch in enumerate(read_dataset(folder / "rows.jsonl").iter(workload.prompts)):
        sampling = SamplingParams(
            n=workload.group_size, max_tokens=workload.max_new_tokens_in(step), logprobs=0, detokenize=False
        )
        started = time.perf_counter()
        engine.generate(batch["prompt"], sampling, use_tqdm=False)
        seconds.append(time.perf_counter() - started)
    return {"seconds": seconds}


def run_quickstart_in_trl(seed: int, folder: Path) -> dict[str, Any]:
    """Takes the hyperparameters from our recipe, so that both sides have the same."""
    from nemo_rl_lite.config.compose import Composer
    from nemo_rl_lite.config.settings import Settings
    from nemo_rl_lite.rewards import math_reward

    settings = Settings.model_validate(Composer().settings(["+recipe=quickstart"]))
    grpo = settings.grpo
    optimizer = settings.policy.optimizer
    config = GRPOConfig(
        **training_arguments(folder, grpo.max_num_steps),
        model_init_kwargs={"dtype": torch.float32},
        seed=seed,
        num_generations=grpo.num_generations_per_prompt,
        per_device_train_batch_size=grpo.num_prompts_per_step * grpo.num_generations_per_prompt,
        max_completion_length=settings.policy.generation.max_new_tokens,
        learning_rate=optimizer.lr,
        weight_decay=optimizer.weight_decay,
        lr_scheduler_type="constant",
    )
    dataset = read_dataset(settings.data.train.data_path)
    timer = StepTimer()
    trainer = GRPOTrainer(settings.policy.model_name, math_reward, config, dataset, callbacks=[timer])
    trainer.train()
    step_logs = trainer.state.log_history[:-1]  # the last entry sums up the run
    return {"seconds": timer.seconds, "rewards": [log["reward"] for log in step_logs]}


def run_agent_in_trl(task: str, folder: Path) -> dict[str, Any]:
    dataset = read_dataset(folder / "rows.jsonl")
    config = GRPOConfig(
        **training_arguments(folder, steps=len(dataset) // agents.PROMPTS),
        model_init_kwargs={"dtype": torch.float32},
        num_generations=agents.GROUP_SIZE,
        per_device_train_batch_size=agents.GROUP_SIZE // 2,  # a whole group would take most of the memory
        gradient_accumulation_steps=agents.PROMPTS * 2,
        max_completion_length=200,  # for all turns and results together, which need about 130
        max_tool_calling_iterations=agents.TURNS - 1,
        shuffle_dataset=False,
    )
    timer = StepTimer()
    model = str(folder / "taught/hf")
    trainer = GRPOTrainer(
        model, args=config, train_dataset=dataset, environment_factory=TOOL_TASKS[task], callbacks=[timer]
    )
    trainer.train()
    step_logs = trainer.state.log_history[:-1]
    calls = [log["tools/call_frequency"] for log in step_logs]
    return {"seconds": timer.seconds, "calls": calls, "tokens": [log["completions/mean_length"] for log in step_logs]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peers = parser.add_subparsers(dest="peer", required=True)
    for name in ("trl", "vllm"):
        speed = peers.add_parser(name, help="a workload of benchmarks.speed")
        speed.add_argument("workload", choices=WORKLOADS)
        speed.add_argument("folder", type=Path, help="holds model/ and rows.jsonl")
    learning = peers.add_parser("quickstart", help="the quickstart in TRL, for benchmarks.learning")
    learning.add_argument("seed", type=int)
    learning.add_argument("folder", type=Path)
    agent = peers.add_parser("agent", help="the multi-turn task of benchmarks.agents in TRL")
    agent.add_argument("task", choices=TOOL_TASKS)
    agent.add_argument("folder", type=Path)
    args = parser.parse_args()
    if args.peer == "trl":
        result = run_trl(WORKLOADS[args.workload], args.folder)
    elif args.peer == "vllm":
        result = run_vllm(WORKLOADS[args.workload], args.folder)
    elif args.peer == "agent":
        result = run_agent_in_trl(args.task, args.folder)
    else:
        result = run_quickstart_in_trl(args.seed, args.folder)
    print("\n" + json.dumps(result))


if __name__ == "__main__":
    main()
