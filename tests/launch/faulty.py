"""train.py with one fault put in: `faulty.py FAULT key=value ...`.

- `raise`, `hang`: in the second step rank 1 does that, just before a collective.
- `slow_save`: from the second step on, a checkpoint takes `SAVE_SECONDS` to write.
- `slow_data`: the data is not read for as long as the file that HOLD names is there.
"""

import os
import signal
import sys
import time
from functools import partial
from itertools import count

from nemo_rl_lite.cli import main

SAVE_SECONDS = 8
HANG_TIMEOUT = {"cluster.hang_timeout_seconds": SAVE_SECONDS // 2}


def on_rank_1(fault):
    import torch

    if torch.distributed.get_rank() == 1:
        if fault == "hang":
            time.sleep(600)
        raise ZeroDivisionError("the first error")


def slow_down_saving():
    from torch.distributed import checkpoint

    def slow_save(tensors, storage_writer, save=checkpoint.save, **options):
        with (storage_writer.path / "__0_0.distcp").open("wb", buffering=0) as shard:
            for _ in range(4 * SAVE_SECONDS):
                shard.write(b"0")
                time.sleep(0.25)
        save(tensors, storage_writer=storage_writer, **options)

    if checkpoint.save.__name__ != slow_save.__name__:
        checkpoint.save = slow_save


def call_in_second_step(function):
    """Has every worker call `function` from within the loss."""
    from nemo_rl_lite.driver.policy import Policy

    real_train_step = Policy.train_step
    steps = count(1)

    def train_step(policy, samples, loss, *rest):
        def faulty_loss(logprobs, values):
            function()
            return loss(logprobs, values)

        return real_train_step(policy, samples, faulty_loss if next(steps) == 2 else loss, *rest)

    Policy.train_step = train_step


def hold_data():
    from nemo_rl_lite.driver import run

    real_checked_data = run.checked_data

    def checked_data(plan):
        while os.path.exists(os.environ["HOLD"]):
            time.sleep(0.02)
        return real_checked_data(plan)

    run.checked_data = checked_data


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it
    fault = sys.argv.pop(1)
    if fault == "slow_data":
        hold_data()
    elif fault == "slow_save":
        call_in_second_step(slow_down_saving)
    else:
        call_in_second_step(partial(on_rank_1, fault))
    sys.exit(main())
