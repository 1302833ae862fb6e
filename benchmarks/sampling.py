"""Times our sampler alone, for `benchmarks.speed`, on a model that one GPU cannot train. Prints one line of JSON."""

import argparse
import json
import time
from collections.abc import Sequence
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


def make_requests(policy: Policy, texts: Sequence[str], group_size: int, max_new_tokens: int) -> list[Request]:
    requests: list[Request] = []
    for group, text in enumerate(texts):
        prompt = policy.encode_prompt(text)
        for _ in range(group_size):
            requests.append(Request(group, prompt, max_new_tokens, seed=len(requests)))
    return requests


def time_steps(workload: Workload, folder: Path, overrides: list[str]) -> list[float]:
    """Returns the seconds that each batch of prompts took."""
    plan = make_plan(Composer().settings(overrides), with_data=False, trains=False)
    tokenizer = load_tokenizer(plan.settings.policy.tokenizer, plan.model_name, Cache(plan.settings.data))
    texts = [json.loads(line)["prompt"] for line in (folder / "rows.jsonl").read_text().splitlines()]
    seconds = []
    with on_ray(plan, folder) as start_workers, start_workers(folder / "model") as workers:
        policy = Policy(plan, workers, tokenizer)
        for step, batch in enumerate(batched(texts, workload.prompts)):
            started = time.perf_counter()
            policy.sample(make_requests(policy, batch, workload.group_size, workload.max_new_tokens_in(step)))
            seconds.append(time.perf_counter() - started)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("folder", type=Path, help="holds model/ and rows.jsonl")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    seconds = time_steps(WORKLOADS[args.workload], args.folder, args.overrides)
    print("\n" + json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main()
