"""The Plan, as `plan.json` holds it and as the user reads it."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from rich.text import Text

from nemo_rl_lite.data.prepare import PreparedData
from nemo_rl_lite.data.splits import listed
from nemo_rl_lite.driver.dataloader import DataLoader
from nemo_rl_lite.driver.microbatching import assign_microbatches
from nemo_rl_lite.driver.run_directory import preview_row
from nemo_rl_lite.driver.tracking.console import printable
from nemo_rl_lite.planning.packing import group_by_prompt, microbatch_length, segment_lengths, to_segments
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight.hardware import missing_for_triton
from nemo_rl_lite.preflight.host_memory import node_bytes
from nemo_rl_lite.preflight.memory import sampling_bytes, training_bytes
from nemo_rl_lite.protocol.types import Sample

GIB = 2**30
SHOWN_TOKENS = 600


def plan_facts(plan: Plan, data: PreparedData) -> dict[str, Any]:
    layout, batches = plan.layout, DataLoader(plan, len(data.train))
    return {
        "parameters": plan.model.parameters,
        "device": plan.device,
        "precision": plan.precision,
        "world_size": layout.world_size,
        "data_parallel_size": layout.dp,
        "tensor_model_parallel_size": layout.tp,
        "context_parallel_size": layout.cp,
        "pipeline_model_parallel_size": layout.pp,
        "expert_model_parallel_size": layout.ep,
        "sequence_parallel": layout.sp,
        "make_sequence_length_divisible_by": plan.padding.divisor,
        "microbatch_multiple": plan.padding.microbatch_multiple,
        "max_total_sequence_length": plan.max_length,
        "train_global_batch_size": plan.batch_size,
        "train_mb_tokens": plan.microbatch_tokens,
        "kv_cache_tokens": plan.kv_cache_tokens,
        "steps": batches.steps,
        "batch_limit": batches.limit,
        "train_rows": len(data.train),
        "dropped_rows": data.train.dropped,
        "validation_rows": len(data.validation or ()),
        "dropped_validation_rows": data.validation.dropped if data.validation else 0,
        "sources": {role: [one.as_json() for one in reports] for role, reports in data.reports.items()},
        "rebuilt_tokenizer": plan.settings.policy.tokenizer.rebuild,
        "tokenizer_notes": [note.text for note in data.tokenizer.notes if not note.is_warning],
        "padding_share": _padding_share(plan, data),
        "memory_bytes": {"training": training_bytes(plan), "sampling": sampling_bytes(plan)},
        "host_memory_bytes": node_bytes(plan),
    }


def summary(plan: Plan, facts: dict[str, Any]) -> str:
    layout, settings, padding = plan.layout, plan.settings, plan.padding
    kernels = _kernels(plan)
    batch = f"{plan.batch_size} rows"
    rollout = settings.rollout
    if rollout:
        batch = f"{rollout.num_prompts_per_step} prompts x {rollout.num_generations_per_prompt} samples"
    up_to = "up to " if rollout and rollout.batches_vary and facts["batch_limit"] else ""
    validation_rows, most = facts["validation_rows"], settings.loop.max_val_samples
    some = f"{most:,} of " if most and most < validation_rows else ""
    held_out = f", {some}{validation_rows:,} to validate" if validation_rows else ""
    dropped = facts["dropped_rows"] + facts["dropped_validation_rows"]
    given = "" if padding.divisor == layout.least_divisor else f", a multiple of {layout.least_divisor}"
    rows = {
        "Model": f"{plan.model_name}: {plan.model.parameters / 1e6:,.0f}M parameters in {plan.precision}, {kernels}",
        "Layout": f"{layout.world_size} x {plan.device} = {layout}",
        "Data": f"{facts['train_rows']:,} rows to train{held_out}; {dropped:,} dropped "
        f"(limit {plan.max_length:,} tokens)"
        + "".join(
            f"\n{'':9}{line}"
            for line in (*_source_lines(facts["sources"], rollout is not None), *facts["tokenizer_notes"])
        ),
        "Steps": f"{settings.algorithm}, {up_to}{facts['steps']:,} x {batch}, "
        f"microbatches of {plan.microbatch_tokens:,} tokens",
        "Padding": f"sequences to {padding.divisor}{given} = {layout.divisor_derivation}; microbatches to "
        f"{padding.microbatch_multiple}; {facts['padding_share']:.1%} of the first step's tokens",
    }
    for phase, parts in facts["memory_bytes"].items():
        if parts:
            total = f"{sum(parts.values()) / GIB:.1f} of {plan.device_memory / GIB:.1f} GiB a worker"
            rows[phase.capitalize()] = f"{total} ({_detail(parts)})"
    if parts := facts["host_memory_bytes"]:
        rows["Host"] = f"a further {sum(parts.values()) / GIB:.1f} GiB a node ({_detail(parts)})"
    rows["Output"] = settings.output_dir
    if not plan.triton:
        rows["Warning"] = f"Triton needs {missing_for_triton()}. Its kernels are off, and sampling will be very slow."
    return "\n".join(f"{name:9}{text}" for name, text in rows.items())


def first_row(plan: Plan, data: PreparedData) -> Text:
    row = preview_row(plan, data, 0)
    pairs = list(zip(row["token_ids"], row["loss_mask"], strict=True))
    shown = Text(
        "\nThe first row, with trained tokens in ⟦brackets⟧:\n" if any(row["loss_mask"]) else "\nThe first prompt:\n"
    )
    if len(pairs) > SHOWN_TOKENS:
        shown.append(f"({len(pairs) - SHOWN_TOKENS:,} tokens, and then) ", "dim")
    for trained, run in groupby(pairs[-SHOWN_TOKENS:], key=lambda pair: pair[1]):
        text = printable(data.tokenizer.decode([[token for token, _ in run]], skip_special_tokens=False)[0])
        shown.append(f"⟦{text}⟧" if trained else text, "bold green" if trained else "")
    return shown


def _source_lines(sources: dict[str, list[dict[str, Any]]], has_rewards: bool) -> Iterator[str]:
    others = "not used in the prompt, and given to the rewards" if has_rewards else "not used"
    for role, accounts in sources.items():
        for account in accounts:
            files = [Path(file) for file in account["files"]]
            is_whole = [file.name for file in files] in ([], [Path(account["path"]).name])
            read = "" if is_whole else f", read: {listed([Path(*file.parts[-2:]) for file in files])}"
            yield f"{role}: {account['path']}{read}"
            if account["used_columns"]:
                unused = f"; {others}: {', '.join(account['unused_columns'])}" if account["unused_columns"] else ""
                yield f"  columns used: {', '.join(account['used_columns'])}{unused}"
            yield from (f"  {note}" for note in account["notes"])


def _kernels(plan: Plan) -> str:
    text = "Transformer Engine" if plan.transformer_engine else "PyTorch's kernels"
    if plan.device == "cpu":
        return text
    if plan.precision == "bfloat16" and plan.kernels.transformer_engine and not plan.transformer_engine:
        text += ", as Transformer Engine is not installed"
    off = [name for name, is_on in plan.kernels if not is_on or (name == "cuda_graphs" and not plan.uses_graphs)]
    return f"{text}; without {', '.join(off)}" if off else text


def _detail(parts: dict[str, int]) -> str:
    return ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items())


def _padding_share(plan: Plan, data: PreparedData) -> float:
    """Completions are taken at half their limit."""
    rows = DataLoader(plan, len(data.train)).next_batch()
    if not plan.settings.rollout:
        samples = [data.train.sample(row) for row in rows]
    else:
        samples = []
        for group, prompt in enumerate(data.train.lengths[rows].tolist()):
            length = prompt + -(-min(plan.max_new_tokens, plan.max_length - prompt) // 2)
            sample = Sample(np.zeros(length, np.int8), np.arange(length) >= prompt, group, prompt)
            samples += [sample] * plan.settings.rollout.num_generations_per_prompt
    real = padded = 0
    for microbatches in assign_microbatches(samples, plan.padding, plan.microbatch_tokens, plan.layout.dp):
        for members in ([samples[index] for index in indices] for indices in microbatches):
            groups = ([members[index] for index in group] for group in group_by_prompt(members))
            tokens = sum(sum(segment_lengths(group, plan.padding)) for group in groups)
            real += sum(len(segment.tokens) for segment in to_segments(members))
            padded += microbatch_length(tokens, plan.padding, plan.least_microbatch)
    return 1 - real / padded
