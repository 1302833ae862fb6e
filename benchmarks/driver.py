"""What one large GRPO step costs the driver, in CPU time and memory.

The driver, Ray and the serialisation are the real ones. Only the workers are stand-ins: one process answers the calls
of all 512 ranks at once, with random tokens.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import string
import tempfile
import time
import types
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.stand_ins import StandInWorker
from benchmarks.workloads import MODEL_CONFIGS
from nemo_rl_lite.config.settings import nested
from nemo_rl_lite.driver.checked_data import checked_data
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.driver.rollout.process_pool import Process, ProcessPool
from nemo_rl_lite.driver.rollout.turn_sampler import TurnSampler
from nemo_rl_lite.driver.run import build_algorithm
from nemo_rl_lite.driver.step_metrics import StepMetrics
from nemo_rl_lite.driver.tracking import lines
from nemo_rl_lite.launch.ray.cluster import connected
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight import make_plan

NODES = 64
TP = 8
GROUP_SIZE = 16
PROMPT_TOKENS = 128
VOCAB_SIZE = 4096


@dataclass(frozen=True)
class Cost:
    """The driver's cost of the last step, and its peak resident memory over all steps."""

    samples: int
    cpu_seconds: float
    detokenising_seconds: float
    reward_seconds: float
    peak_gb: float


def save_inputs(folder: Path, rows: int) -> None:
    """Writes Qwen3-8B's config with no weights, prompts, and a tokenizer whose tokens have about four letters."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import AutoConfig, Qwen2Tokenizer

    AutoConfig.for_model(**MODEL_CONFIGS["qwen3-8b"], bos_token_id=None, eos_token_id=1).save_pretrained(folder)
    pieces = ["<pad>", "<|endoftext|>", *sorted(ByteLevel.alphabet())]
    pieces += [f"{index:04}" for index in range(len(pieces), VOCAB_SIZE)]
    Qwen2Tokenizer({piece: index for index, piece in enumerate(pieces)}, [], pad_token="<pad>").save_pretrained(folder)
    chooser = random.Random(0)
    with (folder / "rows.jsonl").open("w") as file:
        for _ in range(rows):
            print(json.dumps({"prompt": "".join(chooser.choices(string.ascii_letters, k=PROMPT_TOKENS))}), file=file)


def plan_for(folder: Path, prompts: int, new_tokens: int, steps: int) -> Plan:
    settings = {
        "dry_run": True,  # lets this machine plan for GPUs that it does not have
        "output_dir": str(folder / "run"),
        "cluster.device": "cuda",
        "cluster.num_nodes": NODES,
        "cluster.gpus_per_node": TP,
        "policy.model_name": str(folder),
        "policy.max_total_sequence_length": PROMPT_TOKENS + new_tokens,
        "policy.megatron_cfg.tensor_model_parallel_size": TP,
        "data.train.data_path": str(folder / "rows.jsonl"),
        "data.cache_dir": str(folder / "cache"),
        "env.rewards": ["benchmarks.stand_ins:first_token_reward"],
        "grpo.num_prompts_per_step": prompts,
        "grpo.num_generations_per_prompt": GROUP_SIZE,
        "grpo.max_num_steps": steps,
        "loss_fn.reference_policy_kl_penalty": 0.01,
    }
    return make_plan(nested(settings))


def build_cache(plan: Plan) -> None:
    checked_data(plan)


def measure(plan: Plan) -> Cost:
    """Must have a process of its own, since it reads that process's peak memory."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # so that detokenising can be told from what runs beside it
    data = checked_data(plan)
    folder = Path(plan.settings.output_dir)
    folder.mkdir(exist_ok=True)
    with connected(replace(plan, device="cpu")), ProcessPool(plan.settings.env) as pool:
        import ray

        from nemo_rl_lite.launch.ray.calls import ActorGroup

        stand_in = ray.remote(StandInWorker).remote()
        workers = ActorGroup(plan, [stand_in] * plan.layout.world_size, "benchmark", folder)
        policy = Policy(plan, workers, data.tokenizer)
        algorithm: Any = build_algorithm(policy, data, pool)

        apart: Counter[str] = Counter()
        TurnSampler._detokenise = _timed(TurnSampler._detokenise, apart, "detokenising")
        Process.call_or_end = _timed_coroutine(Process.call_or_end, apart, "rewards")
        for step in range(1, algorithm.loader.steps + 1):
            apart.clear()
            started = time.process_time()
            metrics = StepMetrics(plan.model)
            algorithm.step(step, 1e-6, metrics)
            metrics.close(policy.training.peak_flops)
            lines.append(folder / lines.SAMPLES, metrics.samples)
            lines.append(folder / lines.METRICS, [metrics.values])
            seconds = time.process_time() - started

    samples = plan.settings.rollout.samples_per_step
    assert metrics.values["train/tokens"] == samples * (plan.max_length - PROMPT_TOKENS)
    assert metrics.values["train/kl"] == 1, "The workers did not get every trained token once."
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return Cost(samples, seconds - apart.total(), apart["detokenising"], apart["rewards"], peak_bytes / 1e9)


def _timed(function: Callable[..., Any], seconds: Counter[str], name: str) -> Callable[..., Any]:
    """Returns `function`, which then adds the CPU time of its thread to `seconds[name]`."""

    def timed(*args: Any) -> Any:
        started = time.thread_time()
        try:
            return function(*args)
        finally:
            seconds[name] += time.thread_time() - started

    return timed


def _timed_coroutine(function: Callable[..., Any], seconds: Counter[str], name: str) -> Callable[..., Any]:
    """The same for an async function, of which only its own steps count, and not what runs while it waits."""

    @types.coroutine
    def timed(*args: Any, **kwargs: Any) -> Any:
        take_step = _timed(function(*args, **kwargs).send, seconds, name)
        try:
            while True:
                yield take_step(None)
        except StopIteration as end:
            return end.value

    return timed


def _in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, nargs="+", default=[512], help="prompts in a step; one run for each")
    parser.add_argument("--new-tokens", type=int, default=4096, help="tokens in each completion")
    parser.add_argument("--steps", type=int, default=2, help="the last one is timed")
    parser.add_argument("--cold-cache", action="store_true", help="the driver also builds the data's cache first")
    arguments = parser.parse_args()
    print(f"{NODES} replicas of TP {TP}; {GROUP_SIZE} completions of {arguments.new_tokens:,} tokens for each prompt")
    print("samples  CPU seconds  peak GB  | not counted: detokenising  rewards")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _in_new_process(save_inputs, folder, max(arguments.prompts) * arguments.steps)
        for prompts in arguments.prompts:
            plan = plan_for(folder, prompts, arguments.new_tokens, arguments.steps)
            if not arguments.cold_cache:
                _in_new_process(build_cache, plan)
            cost = _in_new_process(measure, plan)
            counted = f"{cost.samples:7,}  {cost.cpu_seconds:11.2f}  {cost.peak_gb:7.2f}"
            print(f"{counted}  | {cost.detokenising_seconds:24.1f}s {cost.reward_seconds:7.1f}s", flush=True)
    print(json.dumps(asdict(cost)))


if __name__ == "__main__":
    main()
