"""train.py, in whose second step rank 1 raises or hangs just before a collective: `faulty.py raise|hang key=value`.

With `crawl`, a checkpoint takes 16 s to write instead.
"""

import sys
import time

from nemo_rl_lite.cli import main
from nemo_rl_lite.driver.policy import Policy


def with_fault(kind, real=Policy.train_step):
    steps = []

    def slow_down(dcp):
        def crawl(tensors, storage_writer, save=dcp.save, **rest):
            with (storage_writer.path / "__0_0.distcp").open("wb", buffering=0) as shard:
                for _ in range(32):
                    shard.write(b"0")
                    time.sleep(0.5)
            save(tensors, storage_writer=storage_writer, **rest)

        if dcp.save.__name__ == "save":
            dcp.save = crawl

    def train_step(policy, samples, loss, *rest):
        def faulty(logprobs, values):
            import torch

            if kind == "crawl":
                slow_down(torch.distributed.checkpoint)
            elif torch.distributed.get_rank() == 1:
                time.sleep(600 if kind == "hang" else 0)
                raise ZeroDivisionError("the first error")
            return loss(logprobs, values)

        steps.append(None)
        return real(policy, samples, faulty if len(steps) == 2 else loss, *rest)

    return train_step


if __name__ == "__main__":
    Policy.train_step = with_fault(sys.argv[1])
    sys.exit(main(sys.argv[2:]))
