"""DPO (Rafailov et al., 2023) on the Python API. Each line of PAIRS has a `prompt`, and `chosen` and `rejected` texts.

python examples/dpo.py PAIRS model=smollm2-135m output_dir=outputs/dpo
"""

import argparse
import json
import random
from collections.abc import Mapping
from functools import partial
from itertools import batched, cycle, islice
from pathlib import Path

from torch import Tensor
from torch.nn.functional import logsigmoid

from nemo_rl_lite.api import Policy, Sample, open_policy, sample_sums


def dpo_loss(logprobs: Tensor, values: Mapping[str, Tensor], beta: float) -> tuple[Tensor, dict[str, Tensor]]:
    """A pair's loss is spread evenly over its tokens."""
    pair = values["pair"].long()
    margin = sample_sums(values["sign"] * (logprobs - values["reference"]), pair)
    return -logsigmoid(beta * margin) / pair.bincount()[pair], {}


def encode_pairs(policy: Policy, rows: list[dict[str, str]]) -> list[Sample]:
    """Before any update, so that the model is still its own reference."""
    samples = [
        policy.encode(row["prompt"], row[key], group=pair).with_values(pair=pair, sign=sign)
        for pair, row in enumerate(rows)
        for key, sign in (("chosen", 1), ("rejected", -1))
    ]
    return [one.with_values(reference=own) for one, own in zip(samples, policy.logprobs(samples), strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--steps", type=int, help="default: one epoch")
    parser.add_argument("--batch", type=int, default=8, help="pairs in a step")
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--beta", type=float, default=0.1)
    options = parser.parse_intermixed_args()
    rows = [json.loads(line) for line in options.pairs.read_bytes().splitlines() if line.strip()]
    random.Random(0).shuffle(rows)
    loss = partial(dpo_loss, beta=options.beta)

    with open_policy("algorithm=sft", *options.overrides) as policy:
        batches = [encode_pairs(policy, list(some)) for some in batched(rows, options.batch)]
        for step, batch in enumerate(islice(cycle(batches), options.steps or len(batches)), 1):
            update = policy.train_step(batch, loss, options.lr, denominator=len(batch) // 2, whole_groups=True)
            print(f"step {step}  loss {update.metrics['loss']:.4f}")
        policy.export_hf(Path(policy.plan.settings.output_dir, "hf"))


if __name__ == "__main__":
    main()
