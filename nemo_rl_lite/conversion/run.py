"""Translates how long a run lasts, when it validates, and where its files go."""

import math
import re
from collections.abc import Callable
from pathlib import Path

from nemo_rl_lite.conversion.draft import Draft

LEAST_WORKERS_ON_GPUS = 4
"""A file for fewer may as well run on a CPU."""
WHOLE_BATCHES: dict[str, Callable[[float], int]] = {"grpo": math.floor, "distillation": math.ceil}
"""How NeMo-RL rounds the number of validation batches."""


def translate(draft: Draft) -> None:
    name = draft.algorithm
    draft.set("seed", draft.get(f"{name}.seed"))
    steps = draft.number(f"{name}.max_num_steps", -1)
    if steps != -1:
        draft.set(f"{name}.max_num_steps", steps)
        draft.set(f"{name}.stop_at_first_limit", True)
    draft.set("data.drop_last", True)
    for key in (f"{name}.val_period", f"{name}.val_start_at"):
        if draft.has(key):
            draft.set(key, max(0, draft.number(key, 0)))
    draft.set(f"{name}.max_val_samples", _validation_rows(draft))
    _translate_checkpointing(draft)
    workers = draft.number("cluster.num_nodes", 1) * draft.number("cluster.gpus_per_node", 1)
    if workers >= LEAST_WORKERS_ON_GPUS and not draft.config.is_typed("cluster.gpus_per_node"):
        draft.set("cluster.device", "cuda")  # so that a dry run on a login node sizes it for GPUs


def _validation_rows(draft: Draft) -> int | None:
    name = draft.algorithm
    if not draft.config.samples:
        batches = draft.number(f"{name}.val_batches", 0)
        return batches * draft.number(f"{name}.val_global_batch_size", 1) if batches > 0 else None
    rows = draft.number(f"{name}.max_val_samples")
    size = draft.number(f"{name}.val_batch_size")
    if not rows or not size:
        return rows or None
    return WHOLE_BATCHES[name](rows / size) * size or rows


def _translate_checkpointing(draft: Draft) -> None:
    folder = draft.get("checkpointing.checkpoint_dir")
    draft.set("output_dir", folder)
    if folder and any(Path(str(folder)).expanduser().glob("step_*")):
        draft.warn(f"NeMo-RL's checkpoints in {folder} are not resumed. The run starts from policy.model_name.")
    if draft.has("checkpointing.keep_top_k"):
        draft.settings["checkpointing.keep_top_k"] = draft.get("checkpointing.keep_top_k")
    key = "checkpointing.metric_name"
    metric = draft.get(key)
    if not metric or re.match("(train|val)/", str(metric)):
        draft.set(key, metric)
        return
    ours = _our_metric(str(metric), draft.config.samples)
    if ours:
        draft.set(key, ours)
    elif draft.get("checkpointing.enabled", True):
        draft.refuse(key, "No metric here is known to be the same. Name one of metrics.jsonl, such as val/reward.")


def _our_metric(metric: str, samples: bool) -> str | None:
    found = re.fullmatch(r"(train|val):(?:val_|validation-.+?_)?(loss|accuracy|reward)", metric)
    if not found:
        return None
    phase, name = found.groups()
    return f"{phase}/{'reward' if samples and name == 'accuracy' else name}"
