"""Refuses an `output_dir` in which a run would replace what it did not write."""

import os
from pathlib import Path

from nemo_rl_lite.driver.model_folder import refuse_starting_model
from nemo_rl_lite.driver.tracking import lines, report
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.storage import atomic_files, manifest

PLAN_FILES = ("plan.json", "config.yaml", "preview.jsonl")
RUN_FILES = ("run.json", lines.METRICS, lines.SAMPLES)
"""The first of each is written first, and vouches for the others."""
OTHER_FILES = (report.NAME, "wandb_run.json", "mlflow_run.json", "hf")


def check_files(folder: Path) -> None:
    for names, key in ((PLAN_FILES, "steps"), (RUN_FILES, "identity")):
        first = manifest.json_object(folder / names[0])
        is_ours = "format" in first and key in first
        for name in names:
            file = folder / name
            if os.path.lexists(file) and not (is_ours and file.is_file()):
                raise UserError(f"{file} is in the way: no run wrote it. Move it, or set another output_dir.")
    report.check_room(folder / report.NAME)


def check_export(plan: Plan, folder: Path, has_started: bool) -> None:
    refuse_starting_model(plan, folder)
    atomic_files.check_room(folder)
    if not has_started and manifest.is_ours(folder):
        raise UserError(f"{folder} is in the way: this run did not write it. Move it, or set another output_dir.")
