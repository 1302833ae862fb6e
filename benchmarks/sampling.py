"""Our sampler alone, for a model that one GPU cannot train. Prints one line of JSON, as the peers do."""

import json
import sys
import time
from itertools import batched
from pathlib import Path

from benchmarks.workloads import WORKLOADS, Workload
from nemo_rl_lite.config.compose import Composer
from nemo_rl_lite.data.cache.store import Cache
from nemo_rl_lite.data.tokenization.tokenizer import load_tokenizer
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.launch.ray.launcher import on_ray
from nemo_rl_lite.preflight import make_plan
from nemo_rl_lite.protocol.types import Request


def seconds(workload: Workload, folder: Path, overrides: list[str]) -> list[float]:
    plan = make_plan(Composer().settings(overrides), with_data=False, trains=False)
    tokenizer = load_tokenizer(plan.settings.policy.tokenizer, plan.model_name, Cache(plan.settings.data))
    texts = [json.loads(line)["prompt"] for line in (folder / "rows.jsonl").read_text().splitlines()]
    times = []
    with on_ray(plan, folder) as start_workers, start_workers(folder / "model") as workers:
        policy = Policy(plan, workers, tokenizer)
        for step, batch in enumerate(batched(texts, workload.prompts)):
            started = time.perf_counter()
            prompts = [policy.encode_prompt(text) for text in batch]
            groups = [group for group in range(len(prompts)) for _ in range(workload.group)]
            limit = workload.new_tokens_in(step)
            policy.sample([Request(group, prompts[group], limit, seed) for seed, group in enumerate(groups)])
            times.append(time.perf_counter() - started)
    return times


if __name__ == "__main__":
    print(f"\n{json.dumps({'seconds': seconds(WORKLOADS[sys.argv[1]], Path(sys.argv[2]), sys.argv[3:])})}")
