"""SimPO (Meng et al., 2024): python examples/simpo.py PAIRS.jsonl [key=value ...]"""

import json
import sys
from collections.abc import Mapping
from itertools import batched
from pathlib import Path

from torch import Tensor
from torch.nn.functional import logsigmoid

from nemo_rl_lite.api import open_policy, sample_means

BETA = 2.0
TARGET_MARGIN = 1.0
PAIRS_IN_A_STEP = 8


def simpo_loss(logprobs: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    sample = values["sample"]
    lengths = sample.bincount()
    first_tokens = lengths.cumsum(0) - lengths
    rewards = BETA * sample_means(logprobs, sample)[first_tokens]
    chosen, rejected = rewards.view(-1, 2).unbind(1)  # whole groups keep their order
    pair_losses = -logsigmoid(chosen - rejected - TARGET_MARGIN)
    # The trainer sums over tokens, so one token carries each pair's loss.
    return logprobs.new_zeros(len(logprobs)).index_copy(0, first_tokens[::2], pair_losses), {}


if __name__ == "__main__":
    rows = [json.loads(line) for line in Path(sys.argv[1]).read_bytes().splitlines() if line.strip()]
    with open_policy("algorithm=sft", *sys.argv[2:]) as policy:
        settings = policy.plan.settings
        for step, batch in enumerate(batched(rows, PAIRS_IN_A_STEP), 1):
            samples = []
            for pair, row in enumerate(batch):
                samples += [policy.encode(row["prompt"], row[side], group=pair) for side in ("chosen", "rejected")]
            learning_rate = settings.policy.optimizer.lr
            update = policy.train_step(samples, simpo_loss, learning_rate, denominator=len(batch), whole_groups=True)
            print(f"step {step}  loss {update.metrics['loss']:.4f}")
        policy.export_hf(Path(settings.output_dir, "hf"))
