"""Simulates asynchronous RL on many GPUs. No figure that it prints is a measurement.

The driver's own `RunAhead` and `Dispatcher` make every decision, and preflight sizes the KV cache. In place of the
workers there is a clock, which moves by the assumed costs below: Qwen3-8B in bfloat16 on H100s, with TP 1 sampling.
"""

import argparse
import heapq
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks.workloads import MODEL_CONFIGS
from nemo_rl_lite.algorithms.base import Lag
from nemo_rl_lite.config.settings import nested
from nemo_rl_lite.driver.rollout.run_ahead import RunAhead
from nemo_rl_lite.driver.samplers.dispatcher import Dispatcher
from nemo_rl_lite.driver.samplers.sampler_thread import bursts_per_call
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight import make_plan
from nemo_rl_lite.protocol.types import Request

FLOPS = 400e12
"""What a GPU reaches in training and in a sampler's matrix multiplies."""
BYTES_PER_SECOND = 2.5e12
"""At which a decode step reads the weights, and the keys and values of its sequences."""
WEIGHT_UPDATE_SECONDS = 2.0
CALL_SECONDS = 0.01
"""For which a sampler is idle between two calls."""

GPUS_PER_NODE = 8
SAMPLER_SHARE = 5 / 8
GROUP_SIZE = 16
PROMPTS_PER_GPU = 4
PROMPT_TOKENS = 256
MAX_LENGTH = 16384
MEDIAN_TOKENS = 2000
LOG_DEVIATION = 0.9
"""Completions are log-normal. One in a hundred reaches the limit."""

MODES = {
    "colocated, synchronous": None,
    "fixed lag of 1": Lag(1, in_flight=False),
    "in flight, age 1": Lag(1, in_flight=True),
    "in flight, age 4": Lag(4, in_flight=True),
}


@dataclass
class SimulatedBatch:
    tokens: int
    unfinished: int


@dataclass(frozen=True)
class Result:
    """Means over the steps after the warm-up."""

    step_seconds: float
    trainers_busy: float
    samplers_busy: float
    utilisation: float
    """The FLOPs of sampling and training, over what all GPUs could do at `FLOPS`. A busy sampler may do few."""


class SimulatedSamplers:
    """What `RunAhead` calls. Whatever would wait moves the clock."""

    def __init__(self, plan: Plan, samplers: int) -> None:
        assert plan.samplers
        self.now = 0.0
        self.busy_seconds = 0.0
        self.is_behind = False
        self._plan = plan.samplers.plan
        self._steps_per_call = bursts_per_call(plan.samplers) * self._plan.decode_steps_per_sync
        self._dispatcher = Dispatcher(self._plan)
        self._idle = set(range(samplers))
        self._sequences = [np.zeros((3, 0), int) for _ in range(samplers)]
        """For each sampler: the seeds, the tokens sampled so far and the full lengths, oldest first."""
        self._returns: list[tuple[float, int, dict[int, int]]] = []
        self._batch_of_seed: dict[int, SimulatedBatch] = {}
        self._seeds = count()
        self._is_paused = False
        for sampler in self._idle:
            self._dispatcher.join(sampler)

    def start(self, number: int, steps_ahead: int) -> SimulatedBatch:
        samples = self._plan.settings.rollout.samples_per_step
        lengths = np.random.default_rng(number).lognormal(np.log(MEDIAN_TOKENS), LOG_DEVIATION, samples)
        lengths = lengths.clip(1, MAX_LENGTH - PROMPT_TOKENS).astype(int)
        batch = SimulatedBatch(int(lengths.sum()) + samples // GROUP_SIZE * PROMPT_TOKENS, samples)
        prompt = np.zeros(PROMPT_TOKENS, int)
        # The dispatcher does not read `max_new_tokens`, so it does not learn a length before its turn has ended.
        seeds = [next(self._seeds) for _ in lengths]
        self._dispatcher.add(
            Request(seed // GROUP_SIZE, prompt, length, seed)
            for seed, length in zip(seeds, lengths.tolist(), strict=True)
        )
        self._batch_of_seed |= dict.fromkeys(seeds, batch)
        self._call_idle_samplers()
        return batch

    def wait_until_sampled(self, batch: SimulatedBatch) -> None:
        self._run_until(lambda: not batch.unfinished)

    def update_weights(self) -> None:
        self._is_paused = True
        self._run_until(lambda: not self._returns)
        self.now += WEIGHT_UPDATE_SECONDS
        self._is_paused = False
        self.is_behind = False
        self._call_idle_samplers()

    def run_for(self, seconds: float) -> None:
        end = self.now + seconds
        self._run_until(lambda: not self._returns or self._returns[0][0] > end)
        self.now = end

    def _run_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.now, sampler, lengths = heapq.heappop(self._returns)
            self._dispatcher.finish(lengths)
            self._dispatcher.end(lengths)
            for seed in lengths:
                self._batch_of_seed.pop(seed).unfinished -= 1
            self._idle.add(sampler)
            if not self._is_paused:
                self._call(sampler)

    def _call_idle_samplers(self) -> None:
        for sampler in sorted(self._idle):
            self._call(sampler)

    def _call(self, sampler: int) -> None:
        works = self._dispatcher.take(sampler)
        if not works:
            return
        requests = works[0].requests
        sequences = self._sequences[sampler]
        if requests:
            new = np.array([(request.seed, 0, request.max_new_tokens) for request in requests])
            sequences = np.hstack([sequences, new.T])
        seeds, sampled, lengths = sequences
        # The youngest wait if the KV cache is full. Computing their keys again is not counted.
        fits = (sampled + self._steps_per_call + PROMPT_TOKENS // GROUP_SIZE).cumsum() <= self._plan.kv_cache_tokens
        steps = np.minimum(lengths - sampled, self._steps_per_call) * fits
        seconds = self._seconds(len({request.group for request in requests}), sampled, steps)
        sampled += steps
        has_ended = sampled == lengths
        self._sequences[sampler] = sequences[:, ~has_ended]
        finished = dict(zip(seeds[has_ended].tolist(), lengths[has_ended].tolist(), strict=True))
        heapq.heappush(self._returns, (self.now + seconds + CALL_SECONDS, sampler, finished))
        self._idle.remove(sampler)
        self.busy_seconds += seconds

    def _seconds(self, prompts: int, sampled: np.ndarray, steps: np.ndarray) -> float:
        plan = self._plan
        model = plan.model
        cached_numbers = model.layers * model.attention_shape(0, 1).cached_numbers
        read_numbers = steps.max() * model.parameters + steps @ (PROMPT_TOKENS + sampled + steps / 2) * cached_numbers
        flops = 2 * model.parameters * (prompts * PROMPT_TOKENS + steps.sum())
        return float(read_numbers * plan.dtype_bytes / BYTES_PER_SECOND + flops / FLOPS)


def plan_for(model: Path, gpus: int, lag: Lag | None) -> Plan:
    nodes = gpus // GPUS_PER_NODE
    settings = {
        "dry_run": True,  # lets this machine plan for GPUs that it does not have
        "cluster.device": "cuda",
        "cluster.num_nodes": nodes,
        "cluster.gpus_per_node": GPUS_PER_NODE,
        "policy.model_name": str(model),
        "policy.max_total_sequence_length": MAX_LENGTH,
        "policy.megatron_cfg.tensor_model_parallel_size": 4,
        "policy.megatron_cfg.sequence_parallel": True,
        "policy.generation.colocated.enabled": False,
        "policy.generation.colocated.resources.num_nodes": round(SAMPLER_SHARE * nodes),
        "grpo.num_prompts_per_step": PROMPTS_PER_GPU * gpus,
        "grpo.num_generations_per_prompt": GROUP_SIZE,
    }
    if lag:
        settings["grpo.async_grpo"] = {
            "enabled": True,
            "max_trajectory_age_steps": lag.steps,
            "in_flight_weight_updates": lag.in_flight,
        }
    return make_plan(nested(settings), with_data=False)


def simulate(plan: Plan, steps: int) -> Result:
    """Without a lag, all GPUs sample and then all train, with a sampler's KV cache and no weight update."""
    assert plan.samplers
    lag = plan.settings.rollout.lag
    gpus = plan.total_workers
    sampler_count = plan.samplers.count if lag else gpus
    trainer_count = plan.layout.world_size if lag else gpus
    samplers = SimulatedSamplers(plan, sampler_count)
    ahead = RunAhead(lag or Lag(0, in_flight=False), samplers)
    training_flops = 6 * plan.model.parameters

    def take_step(number: int) -> int:
        ahead.forget_up_to(number - 1)
        batch = ahead.take(number, last_number=None)
        samplers.wait_until_sampled(batch)
        samplers.run_for(batch.tokens * training_flops / FLOPS / trainer_count)
        samplers.is_behind = bool(lag)
        return batch.tokens

    numbers = count(1)
    for _ in range(1 + lag.steps if lag else 0):
        take_step(next(numbers))
    started = samplers.now
    samplers.busy_seconds = 0.0
    tokens = sum(take_step(next(numbers)) for _ in range(steps))
    elapsed = samplers.now - started
    return Result(
        step_seconds=elapsed / steps,
        trainers_busy=tokens * training_flops / FLOPS / trainer_count / elapsed,
        samplers_busy=samplers.busy_seconds / sampler_count / elapsed,
        utilisation=tokens * (training_flops + 2 * plan.model.parameters) / FLOPS / gpus / elapsed,
    )


def main() -> None:
    from transformers import AutoConfig

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="+", default=[64, 512])
    parser.add_argument("--steps", type=int, default=20, help="after the warm-up")
    arguments = parser.parse_args()
    print("SIMULATED, from assumed costs")
    print("GPUs  mode                    step, s  speed-up  busy: trainers  samplers  utilisation")
    with tempfile.TemporaryDirectory() as model:
        AutoConfig.for_model(**MODEL_CONFIGS["qwen3-8b"]).save_pretrained(model)
        for gpus in arguments.gpus:
            synchronous = None
            for mode, lag in MODES.items():
                result = simulate(plan_for(Path(model), gpus, lag), arguments.steps)
                synchronous = synchronous or result
                speed = f"{result.step_seconds:7.0f}{synchronous.step_seconds / result.step_seconds:9.2f}x"
                busy = f"{result.trainers_busy:16.0%}{result.samplers_busy:10.0%}{result.utilisation:13.0%}"
                print(f"{gpus:4}  {mode:24}{speed}{busy}", flush=True)


if __name__ == "__main__":
    main()
