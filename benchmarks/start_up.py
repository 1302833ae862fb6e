"""Times how long the command takes to report an error, and to finish the quickstart's first step, with warm caches."""

import argparse
import subprocess
import tempfile
import time
from statistics import median

from benchmarks.measure import TRAIN

QUICKSTART = [*TRAIN, "+recipe=quickstart"]
WRONG_OVERRIDES = {
    "settings alone": ["policy.model_name=null", "grpo.num_prompts=4", "seed=-1"],
    "the model's config": ["policy.megatron_cfg.tensor_model_parallel_size=2"],
}
ONE_STEP_ONLY = [
    "grpo.val_at_start=false",
    "grpo.val_at_end=false",
    "grpo.max_num_steps=1",
    "checkpointing.enabled=false",
]


def seconds_to_error(overrides: list[str]) -> float:
    started = time.perf_counter()
    result = subprocess.run([*QUICKSTART, *overrides], capture_output=True)
    assert result.returncode == 2
    return time.perf_counter() - started


def seconds_to_first_step() -> float:
    """Returns the time until the first step has ended, without the validation that the recipe runs before it."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*QUICKSTART, *ONE_STEP_ONLY, f"output_dir={folder}"]
        seconds = []
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            for line in child.stdout:  # read to the end, so that the run finishes normally
                if line.startswith("step 1/"):
                    seconds.append(time.perf_counter() - started)
    return seconds[0]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for name, overrides in WRONG_OVERRIDES.items():
        seconds = median(seconds_to_error(overrides) for _ in range(5))
        print(f"A mistake in {name}: {seconds:.2f} s")
    seconds = median(seconds_to_first_step() for _ in range(3))
    print(f"The end of the first step: {seconds:.1f} s")


if __name__ == "__main__":
    main()
