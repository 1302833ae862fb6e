"""The same work in TRL, on its fast settings, and in vLLM alone. Each prints one line of JSON."""

import json
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from benchmarks.workloads import WORKLOADS, Workload, random_reward

ON_GPU = torch.cuda.is_available()


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_train_begin(self, *_: object, **__: object) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())

    on_step_end = on_train_begin

    @property
    def steps(self) -> list[float]:
        return [after - before for before, after in pairwise(self.marks)]


def common(folder: Path, steps: int) -> dict[str, Any]:
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    device = {"use_cpu": not ON_GPU, "bf16": ON_GPU, "use_liger_kernel": ON_GPU, "gradient_checkpointing": False}
    return {"output_dir": str(folder / "trl"), "max_steps": steps, **quiet, **device}


def rows_of(file: Path | str) -> Dataset:
    return Dataset.from_list([json.loads(line) for line in Path(file).read_text().splitlines()])


def trl(workload: Workload, folder: Path) -> dict[str, Any]:
    rows, clock, model = rows_of(folder / "rows.jsonl"), Clock(), str(folder / "model")
    options = common(folder, len(rows) // workload.prompts) | {
        "per_device_train_batch_size": workload.peer_microbatch,
        "gradient_accumulation_steps": workload.prompts * (workload.group or 1) // workload.peer_microbatch,
    }
    if workload.group:
        config = GRPOConfig(
            **options,
            model_init_kwargs={"dtype": torch.bfloat16 if ON_GPU else torch.float32},  # no master weights
            num_generations=workload.group,
            max_completion_length=workload.new_tokens,
            use_vllm=ON_GPU,
            vllm_gpu_memory_utilization=0.3,
            vllm_max_model_length=workload.prompt_tokens[1] + workload.new_tokens,
        )
        GRPOTrainer(model, random_reward, config, rows, callbacks=[clock]).train()
    else:
        config = SFTConfig(**options, model_init_kwargs={"dtype": torch.float32}, max_length=workload.prompt_tokens[1])
        SFTTrainer(model, config, train_dataset=rows, callbacks=[clock]).train()
    return {"seconds": clock.steps}


def vllm(workload: Workload, folder: Path) -> dict[str, Any]:
    from vllm import LLM, SamplingParams

    length, seconds = workload.prompt_tokens[1] + workload.new_tokens, []
    engine = LLM(str(folder / "model"), max_model_len=length, max_num_seqs=512, gpu_memory_utilization=0.7)
    for step, batch in enumerate(rows_of(folder / "rows.jsonl").iter(workload.prompts)):
        sampling = SamplingParams(
            n=workload.group, max_tokens=workload.new_tokens_in(step), logprobs=0, detokenize=False
        )
        started = time.perf_counter()
        engine.generate(batch["prompt"], sampling, use_tqdm=False)
        seconds.append(time.perf_counter() - started)
    return {"seconds": seconds}


def quickstart(seed: int, folder: Path) -> dict[str, Any]:
    """With the recipe's own settings."""
    from nemo_rl_lite.config.compose import Composer
    from nemo_rl_lite.config.settings import Settings
    from nemo_rl_lite.rewards import math_reward

    ours = Settings.model_validate(Composer().settings(["+recipe=quickstart"]))
    grpo, adam, clock = ours.grpo, ours.policy.megatron_cfg.optimizer, Clock()
    config = GRPOConfig(
        **common(folder, grpo.max_num_steps),
        model_init_kwargs={"dtype": torch.float32},
        seed=seed,
        num_generations=grpo.num_generations_per_prompt,
        per_device_train_batch_size=grpo.num_prompts_per_step * grpo.num_generations_per_prompt,
        max_completion_length=ours.policy.generation.max_new_tokens,
        learning_rate=adam.lr,
        weight_decay=adam.weight_decay,
        lr_scheduler_type="constant",
    )
    trainer = GRPOTrainer(ours.policy.model_name, math_reward, config, rows_of(ours.data.train.data_path))
    trainer.add_callback(clock)
    trainer.train()
    return {"seconds": clock.steps, "rewards": [line["reward"] for line in trainer.state.log_history[:-1]]}


if __name__ == "__main__":
    peer, which, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    result = (
        quickstart(int(which), folder)
        if peer == "quickstart"
        else {"trl": trl, "vllm": vllm}[peer](WORKLOADS[which], folder)
    )
    print(f"\n{json.dumps(result)}")
