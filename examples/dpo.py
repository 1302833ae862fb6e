"""DPO (Rafailov et al., 2023), written with the Python API.

Each line of PAIRS is a JSON object with the strings `prompt`, `chosen` and `rejected`:

python examples/dpo.py PAIRS model=smollm2-135m output_dir=outputs/dpo
"""

import argparse
import json
import random
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import batched
from pathlib import Path

from torch import Tensor
from torch.nn.functional import logsigmoid

from nemo_rl_lite.api import Policy, Sample, open_policy, sample_sums


def dpo_loss(logprobs: Tensor, values: Mapping[str, Tensor], beta: float) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns each token's loss, and no extra metrics. Every tensor has one entry for each trained token."""
    pair = values["pair"].long()
    log_ratios = logprobs - values["reference_logprobs"]
    # Summing over a pair gives the chosen reply's log-ratio minus the rejected reply's.
    margin = sample_sums(values["sign"] * log_ratios, pair)
    pair_loss = -logsigmoid(beta * margin)
    # The trainer sums over tokens, so each token carries an equal share of its pair's loss.
    tokens_in_pair = pair.bincount()[pair]
    return pair_loss / tokens_in_pair, {}


def encode_pairs(policy: Policy, rows: Sequence[dict[str, str]]) -> list[Sample]:
    """Returns two samples for each row. Call it before training, while the policy is still the reference model."""
    samples = []
    for pair, row in enumerate(rows):
        chosen = policy.encode(row["prompt"], row["chosen"], group=pair)
        rejected = policy.encode(row["prompt"], row["rejected"], group=pair)
        samples.append(chosen.with_values(pair=pair, sign=1))
        samples.append(rejected.with_values(pair=pair, sign=-1))
    reference_logprobs = policy.logprobs(samples)
    return [
        sample.with_values(reference_logprobs=logprobs)
        for sample, logprobs in zip(samples, reference_logprobs, strict=True)
    ]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--steps", type=int, help="default: one epoch")
    parser.add_argument("--batch", type=int, default=8, help="pairs in a step")
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--beta", type=float, default=0.1)
    return parser.parse_intermixed_args()


def main() -> None:
    args = parse_args()
    rows = [json.loads(line) for line in args.pairs.read_bytes().splitlines() if line.strip()]
    random.Random(0).shuffle(rows)
    loss = partial(dpo_loss, beta=args.beta)

    with open_policy("algorithm=sft", *args.overrides) as policy:
        batches = [encode_pairs(policy, batch_rows) for batch_rows in batched(rows, args.batch)]
        for step in range(args.steps or len(batches)):
            batch = batches[step % len(batches)]
            # whole_groups keeps a pair in one microbatch, and the denominator averages the loss over pairs.
            update = policy.train_step(batch, loss, args.lr, denominator=len(batch) // 2, whole_groups=True)
            print(f"step {step + 1}  loss {update.metrics['loss']:.4f}")
        policy.export_hf(Path(policy.plan.settings.output_dir, "hf"))


if __name__ == "__main__":
    main()
