"""`eval`: samples a model on a dataset, and scores it with the run's rewards."""

import json
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import batched, compress, count
from pathlib import Path
from typing import Any

import numpy as np

from nemo_rl_lite.config.data import DataConfig
from nemo_rl_lite.config.policy import MegatronConfig
from nemo_rl_lite.config.settings import is_under, leaves
from nemo_rl_lite.data.dataset import Dataset
from nemo_rl_lite.driver import pass_rates
from nemo_rl_lite.driver.checkpoint_manager import STATE
from nemo_rl_lite.driver.launcher import Launcher
from nemo_rl_lite.driver.policy import Policy
from nemo_rl_lite.driver.rollout.metrics import reported_source, sample_lines
from nemo_rl_lite.driver.rollout.rehearsal import rehearse
from nemo_rl_lite.driver.rollout.reward_pool import RewardPool
from nemo_rl_lite.driver.rollout.runner import RolloutRunner
from nemo_rl_lite.driver.run import checked_data
from nemo_rl_lite.driver.stop_requests import as_interrupt
from nemo_rl_lite.driver.tracking import lines
from nemo_rl_lite.driver.tracking.console import say, warn
from nemo_rl_lite.errors import RunError, SettingsError, UserError
from nemo_rl_lite.models import hub
from nemo_rl_lite.preflight import make_plan
from nemo_rl_lite.preflight.schema import parse_settings
from nemo_rl_lite.rewards.mathematics import answer_of
from nemo_rl_lite.rewards.text import parse_completion
from nemo_rl_lite.storage import atomic_files

FORMAT = 1
STREAM = 2
"""Of seeds, beside those of training and validation."""
SAMPLES_AT_ONCE = 4096
DATA_FOR_TRAINING = ("overlong_rows", "pad_to_max_length", "shuffle", "resume_with_new_tokens")
READS = (
    *("output_dir", "dry_run", "seed", "env", "cluster", "grpo.max_rollout_turns"),
    *(f"data.{key}" for key in DataConfig.model_fields if key not in DATA_FOR_TRAINING),
    *(f"policy.{key}" for key in ("model_name", "precision", "max_total_sequence_length", "tokenizer", "generation")),
    *(f"policy.megatron_cfg.{key}" for key in MegatronConfig.model_fields if "parallel" in key and "data" not in key),
)


@dataclass(frozen=True)
class EvalOptions:
    samples: int = 8
    """For each prompt."""
    rows: int | None = None
    pass_reward: float = 1.0


@dataclass
class _Tally:
    by_prompt: dict[str, list[float]] = field(default_factory=dict)
    """Each metric's value for each prompt."""
    by_source: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """The same for each source of a mix."""
    scored_by: Counter[str] = field(default_factory=Counter)
    """How many samples each reward scored."""
    unscored: int = 0

    def add(self, metric: str, value: float, source: str | None) -> None:
        self.by_prompt.setdefault(metric, []).append(value)
        if source is not None:
            self.by_source.setdefault(source, {}).setdefault(metric, []).append(value)


def evaluate(given: Mapping[str, Any], typed_keys: Collection[str], options: EvalOptions, launcher: Launcher) -> None:
    """It takes the settings of a training run, and names those among `typed_keys` that it leaves out."""
    if options.samples < 1 or (options.rows is not None and options.rows < 1):
        raise UserError("--samples and --rows must be at least 1.")
    if idle := [key for key in typed_keys if key in leaves() and not any(is_under(key, read) for read in READS)]:
        say(f"Left out, as they are only for training: {', '.join(idle)}")
    if mistakes := parse_settings(given)[1]:
        raise SettingsError(mistakes)
    settings = _picked(given)
    if settings["cluster"]["launcher"] == "slurm":
        raise UserError("An evaluation is not submitted to Slurm. Run the command under srun, without cluster=slurm.")
    if not settings["data"]["train"]["data_path"]:
        settings["data"]["train"] |= settings["data"]["validation"]
    group = max(2, options.samples)
    settings["grpo"] |= {"num_generations_per_prompt": group, "num_prompts_per_step": SAMPLES_AT_ONCE // group or 1}
    name = settings["policy"]["model_name"]
    with as_interrupt(), _as_model(name) as model_folder:
        settings["policy"]["model_name"] = model_folder
        plan = make_plan(settings, trains=False)
        data = checked_data(plan)
        for warning in data.warnings:
            warn(f"{warning}.")
        rows = data.validation or data.train
        if plan.settings.dry_run:
            rehearse(plan, data, steps=1)
            return say(f"The dry run found nothing wrong. {len(rows.first(options.rows)):,} rows would be scored.")
        _point_to_trained_model(name, Path(plan.settings.output_dir, "hf"))
        weights = hub.fetch_weights(plan.model_name)
        folder = next(path for n in count(1) if not (path := Path(plan.settings.output_dir, f"eval_{n}")).exists())
        folder.mkdir(parents=True)
        with (
            RewardPool(plan.settings.env, warn) as reward_pool,
            launcher(plan, folder.absolute() / "logs") as start_workers,
            start_workers(weights) as workers,
        ):
            tally = _run_eval(RolloutRunner(Policy(plan, workers, data.tokenizer), reward_pool), rows, options, folder)
    used = plan.settings.model_dump()
    used["policy"]["model_name"] = name  # a checkpoint's export is gone by now
    _report(tally, used, rows, options, folder)


def _report(tally: _Tally, settings: dict[str, Any], rows: Dataset, options: EvalOptions, folder: Path) -> None:
    if not tally.by_prompt:
        raise RunError(f"No sample got a score. They are in {folder}")
    name, unscored = settings["policy"]["model_name"], tally.unscored
    scores = _with_intervals(tally.by_prompt)
    sources = {source: _with_intervals(by_prompt) for source, by_prompt in tally.by_source.items()}
    facts = {"model": name, "rows": len(tally.by_prompt["pass@1"]), "dropped_rows": rows.dropped}
    facts |= {"samples": options.samples, "unscored_samples": unscored}
    result = {"format": FORMAT, **facts, "scores": scores, "sources": sources, "settings": settings}
    atomic_files.write_text(folder / "eval.json", json.dumps(result, indent=2))
    say(f"\n{name} on {facts['rows']:,} rows ({rows.dropped:,} dropped), with 95% intervals:")
    _show(scores)
    for source, of_source in sources.items():
        say(f"\nOf those, {source}:")
        _show(of_source)
    for reward, scored in tally.scored_by.items():
        if not scored:
            warn(f"The reward {reward} scored no sample, so these figures come from the others alone.")
    if unscored:
        warn(
            f"{unscored:,} samples got no score, and are left out. So is each row with fewer than k scores from pass@k."
        )
    say(f"Every sample is in {folder}")


def _with_intervals(by_prompt: Mapping[str, list[float]]) -> dict[str, dict[str, float]]:
    return {metric: pass_rates.with_interval(values) for metric, values in by_prompt.items()}


def _show(scores: Mapping[str, Mapping[str, float]]) -> None:
    for metric, score in scores.items():
        say(f"{metric:14}{score['value']:7.1%}  ({score['low']:.1%} to {score['high']:.1%})")


def _point_to_trained_model(name: str, trained: Path) -> None:
    """A training command's own arguments name the model that it started from."""
    is_of_the_run = Path(name).absolute().is_relative_to(trained.parent.absolute())
    if trained.is_dir() and not is_of_the_run:
        say(f"This scores {name}. For the trained model, add policy.model_name={trained}")


def _run_eval(runner: RolloutRunner, rows: Dataset, options: EvalOptions, folder: Path) -> _Tally:
    settings, chosen = runner.policy.plan.settings, rows.first(options.rows)
    answer = answer_of if "math" in settings.env.rewards else lambda reply: parse_completion(reply).answer
    assert settings.rollout
    prompts_at_once = settings.rollout.num_prompts_per_step
    tally = _Tally()
    done = 0
    for chunk in batched(chosen, prompts_at_once):
        progress = {"global_step": 0, "max_steps": 1, "epoch": 0.0}
        batch = runner.run([rows.prompt(row) for row in chunk], options.samples, [STREAM, chunk[0]], progress)
        lines.append(folder / lines.SAMPLES, sample_lines(batch, batch.scores.total.size, "validation"))
        for name, values in batch.scores.by_name.items():
            tally.scored_by[name] += int(np.isfinite(values).sum())
        for group, totals in zip(batch.groups, batch.scores.total, strict=True):
            scored = ~np.isnan(totals)
            passed = (totals[scored] >= options.pass_reward).tolist()
            tally.unscored += len(group) - len(passed)
            source = reported_source(group[0].prompt, rows.is_mix)
            for k in sorted({options.samples, *(2**power for power in range(options.samples.bit_length()))}):
                if k <= len(passed):
                    tally.add(f"pass@{k}", pass_rates.pass_at(k, passed), source)
            if options.samples > 1 and passed:
                answers = [answer(episode.completion) for episode in compress(group, scored)]
                tally.add(f"majority@{options.samples}", pass_rates.majority(answers, passed), source)
        done += len(chunk)
        say(f"{done:,} of {len(chosen):,} rows")
    return tally


def _picked(given: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    picked = {}
    for name, value in given.items():
        if prefix + name in READS:
            picked[name] = value
        elif any(is_under(key, prefix + name) for key in READS):
            picked[name] = _picked(value, f"{prefix}{name}.")
    return picked


@contextmanager
def _as_model(name: str | None) -> Iterator[str | None]:
    """A checkpoint is exported for the time being, beside itself so that every node sees it."""
    if not name or not Path(name, STATE).is_file():
        yield name
        return
    from nemo_rl_lite.driver.export import export

    with tempfile.TemporaryDirectory(prefix=".eval", dir=Path(name).absolute().parent) as folder:
        export(Path(name), Path(folder, "hf"))
        yield str(Path(folder, "hf"))
