"""Short ways to write settings, run them, and read what they wrote."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import pytest

from nemo_rl_lite.config.settings import nested
from nemo_rl_lite.driver.run import run
from nemo_rl_lite.driver.tracking import lines
from nemo_rl_lite.driver.tracking.log import RunLogger
from nemo_rl_lite.errors import Saved
from nemo_rl_lite.preflight import make_plan
from tests.ranks import forked

ROOT = Path(__file__).parent.parent
REWARDS = str(ROOT / "tests/user_functions.py")
MEGATRON = "policy.megatron_cfg"
DTENSOR = {"policy.dtensor_cfg.enabled": True}
SHORT = {
    "tp": f"{MEGATRON}.tensor_model_parallel_size",
    "cp": f"{MEGATRON}.context_parallel_size",
    "pp": f"{MEGATRON}.pipeline_model_parallel_size",
    "ep": f"{MEGATRON}.expert_model_parallel_size",
    "sp": f"{MEGATRON}.sequence_parallel",
    "recompute": f"{MEGATRON}.activation_checkpointing",
    "lr": f"{MEGATRON}.optimizer.lr",
    "dtensor_tp": "policy.dtensor_cfg.tensor_parallel_size",
    "dtensor_cp": "policy.dtensor_cfg.context_parallel_size",
    "dtensor_sp": "policy.dtensor_cfg.sequence_parallel",
    "dtensor_recompute": "policy.dtensor_cfg.activation_checkpointing",
    "workers": "cluster.gpus_per_node",
    "device": "cluster.device",
    "budget": "policy.sequence_packing.train_mb_tokens",
    "length": "policy.max_total_sequence_length",
    "divisor": "policy.make_sequence_length_divisible_by",
    "precision": "policy.precision",
    "kl": "loss_fn.reference_policy_kl_penalty",
    "sampler_tp": "policy.generation.tensor_parallel_size",
    "sampler_pp": "policy.generation.pipeline_parallel_size",
    "sampler_ep": "policy.generation.expert_parallel_size",
    "bucket_mib": "policy.generation.colocated.weight_bucket_mib",
}
LAYOUTS = {
    "one": {},
    "tp+sp": {"tp": 2, "sp": True},
    "cp2": {"cp": 2},
    "cp3": {"cp": 3},
    "dp2": {"workers": 2},
    "tp*cp": {"tp": 2, "sp": True, "cp": 2},
}
MOE_LAYOUTS = {
    "one": {},
    "pp2": {"pp": 2},
    "ep2": {"ep": 2},
    "tp+sp": {"tp": 2, "sp": True},
    "cp2": {"cp": 2},
    "pp*tp*ep": {"pp": 3, "tp": 2, "sp": True, "ep": 2},
    "dp*cp*ep": {"cp": 2, "ep": 2, "workers": 4, "recompute": True},
}
# With the default, Adam would blow rounding errors in gradients near 0 up into whole steps.
STEADY = {"lr": 1e-2, f"{MEGATRON}.optimizer.adam_eps": 1e-3}
SFT = {"algorithm": "sft", "policy.train_global_batch_size": 4, "sft.max_num_steps": 2, **STEADY}
GRPO = {
    "env.rewards": [f"{REWARDS}:even_share"],
    "grpo.num_prompts_per_step": 3,
    "grpo.num_generations_per_prompt": 4,
    "grpo.max_num_steps": 2,
    "policy.generation.max_new_tokens": 6,
    **STEADY,
}
FOUR_STEPS = SFT | {"sft.max_num_steps": 4}
EVERY_STEP = {"checkpointing.save_period": 1}


def apart(per_node=1, nodes=None):
    """Returns the settings that give the samplers workers of their own. A tiny model takes many buckets."""
    colocated = {"enabled": False, "resources.gpus_per_node": per_node, "resources.num_nodes": nodes}
    return {f"policy.generation.colocated.{key}": value for key, value in colocated.items()} | {"bucket_mib": 0.02}


def lagging(steps, in_flight=False):
    values = {"enabled": True, "max_trajectory_age_steps": steps, "in_flight_weight_updates": in_flight}
    return {f"grpo.async_grpo.{key}": value for key, value in values.items()}


def pairings(families, layouts, for_all):
    """Pairs every layout with the first family, and those `for_all` with the others. The rest are `exhaustive`."""
    params = []
    for family, layout in product(families, layouts):
        always_runs = family == families[0] or layout in for_all
        params.append(pytest.param(family, layout, marks=() if always_runs else pytest.mark.exhaustive))
    return params


def dotted(*settings, **short):
    """Merges settings, of which the later win, and spells out the names in `SHORT`."""
    merged = {"device": "cpu"}
    for more in (*settings, short):
        merged |= more
    return {SHORT.get(key, key): value for key, value in merged.items()}


def plan_for(model, *settings, **short):
    """Returns a plan with no data."""
    return make_plan(nested(dotted({"policy.model_name": str(model), "length": 256}, *settings, **short)), False)


@dataclass(frozen=True)
class Job:
    """A model, training rows and an output_dir. Its methods take settings as `dotted` does."""

    model: Path
    rows: Path
    folder: Path

    def named(self, name):
        return replace(self, folder=self.folder.parent / name)

    def copied_from(self, other):
        """Gives this job a copy of another's output_dir, to go on from or to damage."""
        shutil.copytree(other.folder, self.folder)
        return self

    def settings(self, *settings, **short):
        paths = {"policy.model_name": self.model, "data.train.data_path": self.rows, "output_dir": self.folder}
        return dotted({key: str(path) for key, path in paths.items()}, {"length": 128}, *settings, **short)

    def plan(self, *settings, **short):
        return make_plan(nested(self.settings(*settings, **short)))

    def run(self, *settings, **short):
        run(self.plan(*settings, **short), forked)
        return self

    def arguments(self, *settings, **short):
        given = self.settings(*settings, **short).items()
        return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in given]

    def command(self, *settings, **short):
        return [sys.executable, str(ROOT / "train.py"), *self.arguments(*settings, **short)]

    def lines(self, name="metrics.jsonl"):
        return list(lines.read(self.folder / name))

    def results(self):
        """Returns the metrics that do not depend on the machine."""
        return [_without_timings(line) for line in self.lines()]

    def checkpoints(self):
        return sorted(path.name for path in (self.folder / "checkpoints").iterdir())


def _without_timings(line):
    return {name: value for name, value in line.items() if not name.startswith(("time/", "perf/"))}


def stop_after(job, step, *settings, number=signal.SIGTERM):
    """Runs the job, sends it a signal in `step`, and expects it to save and stop there."""
    log_step = RunLogger.step

    def log_and_signal(logger, logged_step, *rest):
        log_step(logger, logged_step, *rest)
        if logged_step == step:
            os.kill(os.getpid(), number)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Saved, match=f"after step {step} .* on {number.name}"):
        patch.setattr(RunLogger, "step", log_and_signal)
        job.run(*settings)


def assert_same_run(job, expected, tolerance=1e-4):
    import torch

    from tests.tiny import weights_in

    assert job.lines("samples.jsonl") == expected.lines("samples.jsonl")
    for ours, theirs in zip(job.results(), expected.results(), strict=True):
        assert ours == pytest.approx(theirs, abs=tolerance, rel=tolerance)
    torch.testing.assert_close(
        weights_in(job.folder / "hf"), weights_in(expected.folder / "hf"), atol=tolerance, rtol=0
    )


def finished(command, status=0, **options):
    """Runs a command to its end, and expects this exit status."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result
