"""`eval`: samples a model on a dataset, and scores it with the run's rewards."""

import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import batched, count
from pathlib import Path
from typing import Any

from nemo_rl_lite.config.data import DataConfig
from nemo_rl_lite.config.policy import DTensorConfig, GenerationConfig, MegatronConfig
from nemo_rl_lite.config.settings import SAMPLER_KEYS, VALIDATION_SAMPLING_KEYS, is_under, leaves
from nemo_rl_lite.data.dataset import Dataset
from nemo_rl_lite.driver.checked_data import checked_data
from nemo_rl_lite.driver.checkpoint_manager import STATE
from nemo_rl_lite.driver.eval_scores import EvalOptions, EvalScores
from nemo_rl_lite.driver.launcher import Launcher
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.driver.rollout.dry_run import try_user_code
from nemo_rl_lite.driver.rollout.metrics import sample_lines
from nemo_rl_lite.driver.rollout.process_pool import ProcessPool
from nemo_rl_lite.driver.rollout.runner import RolloutRunner
from nemo_rl_lite.driver.stop_requests import as_interrupt
from nemo_rl_lite.driver.tracking import lines
from nemo_rl_lite.driver.tracking.console import say, warn
from nemo_rl_lite.errors import SettingsError, UserError
from nemo_rl_lite.models import hub
from nemo_rl_lite.preflight import make_plan
from nemo_rl_lite.preflight.schema import parse_settings

SEED_STREAM = 2
"""Keeps the seeds apart from those of training and validation."""
SAMPLES_AT_ONCE = 4096
DATA_FOR_TRAINING = (
    *("overlong_rows", "pad_to_max_length", "shuffle", "drop_last", "resume_with_new_tokens"),
    *("add_eos", "add_generation_prompt", "train_trailing_newlines", "only_unmask_final"),
)
USED_KEYS = (
    *("output_dir", "dry_run", "seed", "env", "cluster", "grpo.max_rollout_turns"),
    *(f"data.{key}" for key in DataConfig.model_fields if key not in DATA_FOR_TRAINING),
    *(f"policy.{key}" for key in ("model_name", "precision", "max_total_sequence_length", "tokenizer")),
    *(
        {f"policy.generation.{key}" for key in GenerationConfig.model_fields}
        - {*SAMPLER_KEYS, *VALIDATION_SAMPLING_KEYS}
    ),
    *(f"policy.megatron_cfg.{key}" for key in MegatronConfig.model_fields if "parallel" in key and "data" not in key),
    *(f"policy.dtensor_cfg.{key}" for key in DTensorConfig.model_fields if key != "activation_checkpointing"),
    "policy.trust_remote_code",
)


def evaluate(given: Mapping[str, Any], typed_keys: Collection[str], options: EvalOptions, launcher: Launcher) -> None:
    """Takes the settings of a training run, and names those among `typed_keys` that it has no use for."""
    if options.samples < 1 or (options.rows is not None and options.rows < 1):
        raise UserError("--samples and --rows must be at least 1.")
    unused = [key for key in typed_keys if key in leaves() and not any(is_under(key, used) for used in USED_KEYS)]
    unused = [key for key in unused if not key.endswith(".max_rollout_turns")]  # of any algorithm
    if unused:
        say(f"Left out, as they are only for training: {', '.join(unused)}")
    settings = _eval_settings(given, options)
    source = settings["policy"]["model_name"]
    with as_interrupt(), _exported_if_checkpoint(source) as model_folder:
        settings["policy"]["model_name"] = model_folder
        plan = make_plan(settings, trains=False)
        data = checked_data(plan)
        for warning in data.warnings:
            warn(f"{warning}.")
        rows = data.validation or data.train
        if plan.settings.dry_run:
            try_user_code(plan, data, steps=1)
            say(f"The dry run found nothing wrong. {len(rows.first(options.rows)):,} rows would be scored.")
            return
        _point_to_trained_model(source, Path(plan.settings.output_dir, "hf"))
        weights = hub.fetch_weights(plan.model_name)
        folder = _new_folder(plan.settings.output_dir)
        with (
            ProcessPool(plan.settings.env, plan.settings.cluster.num_nodes) as pool,
            launcher(plan, folder.absolute() / "logs") as start_workers,
            start_workers(weights) as workers,
            pool.on_nodes_of(workers),
        ):
            runner = RolloutRunner(Policy(plan, workers, data.tokenizer), pool)
            scores = _run_eval(runner, rows, options, folder)
    used_settings = plan.settings.model_dump()
    used_settings["policy"]["model_name"] = source  # a checkpoint's export is gone by now
    scores.report(used_settings, rows.dropped, folder)


def _eval_settings(given: Mapping[str, Any], options: EvalOptions) -> dict[str, Any]:
    """Returns the settings of a GRPO run that samples as the evaluation must, so that preflight can size it."""
    parsed, issues = parse_settings(given)
    if issues:
        raise SettingsError(issues)
    settings = _only_used(given)
    if settings["cluster"]["launcher"] == "slurm":
        raise UserError("An evaluation is not submitted to Slurm. Run the command under srun, without cluster=slurm.")
    if not settings["data"]["train"]["data_path"]:
        settings["data"]["train"] |= settings["data"]["validation"]
    if parsed.rollout:
        settings["grpo"]["max_rollout_turns"] = parsed.rollout.max_rollout_turns
    group_size = max(2, options.samples)
    settings["grpo"]["num_generations_per_prompt"] = group_size
    settings["grpo"]["num_prompts_per_step"] = max(1, SAMPLES_AT_ONCE // group_size)
    return settings


def _run_eval(runner: RolloutRunner, rows: Dataset, options: EvalOptions, folder: Path) -> EvalScores:
    settings = runner.policy.plan.settings
    assert settings.rollout
    chosen = rows.first(options.rows)
    scores = EvalScores(options, is_math="math" in settings.env.rewards, is_mix=rows.is_mix)
    progress = {"global_step": 0, "max_steps": 1, "epoch": 0.0}
    done = 0
    for chunk in batched(chosen, settings.rollout.num_prompts_per_step):
        prompts = [rows.prompt(row) for row in chunk]
        rollouts = runner.run(prompts, options.samples, [SEED_STREAM, chunk[0]], progress)
        lines.append(folder / lines.SAMPLES, sample_lines(rollouts, rollouts.rewards.size, "validation"))
        scores.add(rollouts)
        done += len(chunk)
        say(f"{done:,} of {len(chosen):,} rows")
    return scores


def _point_to_trained_model(name: str, trained: Path) -> None:
    """A training command's own arguments name the model that it started from."""
    is_of_the_run = Path(name).absolute().is_relative_to(trained.parent.absolute())
    if trained.is_dir() and not is_of_the_run:
        say(f"This scores {name}. For the trained model, add policy.model_name={trained}")


def _new_folder(output_dir: str) -> Path:
    candidates = (Path(output_dir, f"eval_{number}") for number in count(1))
    folder = next(path for path in candidates if not path.exists())
    folder.mkdir(parents=True)
    return folder


def _only_used(given: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    used = {}
    for name, value in given.items():
        key = prefix + name
        if key in USED_KEYS:
            used[name] = value
        elif any(is_under(used_key, key) for used_key in USED_KEYS):
            used[name] = _only_used(value, f"{key}.")
    return used


@contextmanager
def _exported_if_checkpoint(name: str | None) -> Iterator[str | None]:
    """A checkpoint is exported for the time being, beside itself so that every node sees it."""
    if not name or not Path(name, STATE).is_file():
        yield name
        return
    from nemo_rl_lite.driver.export import export

    with tempfile.TemporaryDirectory(prefix=".eval", dir=Path(name).absolute().parent) as folder:
        export(Path(name), Path(folder, "hf"))
        yield str(Path(folder, "hf"))
