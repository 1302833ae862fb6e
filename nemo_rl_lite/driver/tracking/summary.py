"""The Plan, as `plan.json` holds it and as the user reads it."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np
from rich.text import Text

from nemo_rl_lite.config.scorer import REWARD_MODEL, TEACHER
from nemo_rl_lite.data.prepare import PreparedData
from nemo_rl_lite.data.splits import listed
from nemo_rl_lite.driver.dataloader import DataLoader
from nemo_rl_lite.driver.microbatching import assign_for
from nemo_rl_lite.driver.run_directory import preview_row
from nemo_rl_lite.driver.tracking.console import printable
from nemo_rl_lite.models import hub
from nemo_rl_lite.models.classifier import Classifier
from nemo_rl_lite.planning.packing import group_by_prompt, microbatch_length, pad_rows, segment_lengths, to_segments
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight.hardware import missing_for_triton
from nemo_rl_lite.preflight.host_memory import node_bytes
from nemo_rl_lite.preflight.memory import sampling_bytes, scoring_bytes, training_bytes
from nemo_rl_lite.protocol.types import Sample

GIB = 2**30
SHOWN_TOKENS = 600
LABEL_WIDTH = 9
SCORER_LABELS = {TEACHER: "Teacher", REWARD_MODEL: "Reward"}


def plan_facts(plan: Plan, data: PreparedData) -> dict[str, Any]:
    """Returns the content of `plan.json`."""
    layout = plan.layout
    sampling_plan = plan.samplers.plan if plan.samplers else plan
    loader = DataLoader(plan, len(data.train))
    return {
        "parameters": plan.model.parameters,
        "backend": plan.settings.policy.backend.name,
        "backend_notes": list(_backend_notes(plan)),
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
        "recurrent_states": plan.state_slots,
        "steps": loader.steps,
        "batch_limit": loader.limit,
        "train_rows": len(data.train),
        "dropped_rows": data.train.dropped,
        "validation_rows": len(data.validation or ()),
        "dropped_validation_rows": data.validation.dropped if data.validation else 0,
        "sources": {role: [one.as_json() for one in reports] for role, reports in data.reports.items()},
        "rebuilt_tokenizer": plan.settings.policy.tokenizer.rebuild,
        "tokenizer_notes": [note.text for note in data.tokenizer.notes if not note.is_warning],
        "padding_share": _padding_share(plan, data),
        "memory_bytes": {"training": training_bytes(plan), "sampling": sampling_bytes(sampling_plan)},
        "samplers": _sampler_facts(plan),
        "scorers": {key: _scorer_facts(scorer) for key, scorer in plan.scorers.items()},
        "reward_model_notes": data.reward_model_notes,
        "host_memory_bytes": node_bytes(plan),
    }


def summary(plan: Plan, facts: dict[str, Any]) -> str:
    """Returns the table that a run prints as it starts."""
    millions = plan.model.parameters / 1e6
    rows = {
        "Model": f"{plan.model_name}: {millions:,.0f}M parameters in {plan.precision}, {_kernels(plan)}",
        "Backend": ("\n" + " " * LABEL_WIDTH).join(facts["backend_notes"]),
        "Layout": f"{plan.layout.world_size} x {plan.device} = {plan.layout}",
        **({"Samplers": _describe_samplers(plan)} if plan.samplers else {}),
        **{SCORER_LABELS[key]: _describe_scorer(scorer, facts) for key, scorer in plan.scorers.items()},
        "Data": _describe_data(plan, facts),
        "Steps": _describe_steps(plan, facts),
        "Padding": _describe_padding(plan, facts),
    }
    for phase, parts in facts["memory_bytes"].items():
        if parts:
            total = f"{sum(parts.values()) / GIB:.1f} of {plan.device_memory / GIB:.1f} GiB a worker"
            rows[phase.capitalize()] = f"{total} ({_in_gib(parts)})"
    host_parts = facts["host_memory_bytes"]
    if host_parts:
        rows["Host"] = f"a further {sum(host_parts.values()) / GIB:.1f} GiB a node ({_in_gib(host_parts)})"
    rows["Output"] = plan.settings.output_dir
    if plan.model.recurrent and plan.device == "cuda" and not plan.has_fla:
        rows["Note"] = "Recurrent layers train in plain PyTorch, which is slow. Install the extra `hybrid`."
    if not plan.triton:
        rows["Warning"] = f"Triton needs {missing_for_triton()}. Its kernels are off, and sampling will be very slow."
    return "\n".join(label.ljust(LABEL_WIDTH) + text for label, text in rows.items())


def first_row(plan: Plan, data: PreparedData) -> Text:
    """Returns the end of the first row as the model sees it, for a dry run."""
    row = preview_row(plan, data, 0)
    if "rejected" in row:
        marked = "the scored token" if plan.model.score_head else "trained tokens"
        chosen = _marked(f"The first pair's chosen side, with {marked} in ⟦brackets⟧:", row, data)
        return chosen + _marked("Its rejected side:", row["rejected"], data)
    if any(row["loss_mask"]):
        heading = "The first row, with trained tokens in ⟦brackets⟧:"
    elif plan.settings.env.environment:
        heading = "The first prompt, without any text that the environment's reset adds:"
    else:
        heading = "The first prompt:"
    return _marked(heading, row, data)


def _marked(heading: str, row: dict[str, Any], data: PreparedData) -> Text:
    pairs = list(zip(row["token_ids"], row["loss_mask"], strict=True))
    shown = Text(f"\n{heading}\n")
    if len(pairs) > SHOWN_TOKENS:
        shown.append(f"({len(pairs) - SHOWN_TOKENS:,} tokens, and then) ", "dim")
    for is_trained, span in groupby(pairs[-SHOWN_TOKENS:], key=lambda pair: pair[1]):
        tokens = [token for token, _ in span]
        text = printable(data.tokenizer.decode([tokens], skip_special_tokens=False)[0])
        if is_trained:
            shown.append(f"⟦{text}⟧", "bold green")
        else:
            shown.append(text)
    return shown


def _sampler_facts(plan: Plan) -> dict[str, int] | None:
    if not plan.samplers:
        return None
    sampler = plan.samplers.plan
    return {
        "count": plan.samplers.count,
        "num_nodes": plan.samplers.share.nodes,
        "gpus_per_node": plan.samplers.share.per_node,
        "tensor_parallel_size": sampler.layout.tp,
        "pipeline_parallel_size": sampler.layout.pp,
        "expert_parallel_size": sampler.layout.ep,
        "kv_cache_tokens": sampler.kv_cache_tokens,
        "recurrent_states": sampler.state_slots,
    }


def _describe_samplers(plan: Plan) -> str:
    assert plan.samplers and plan.settings.rollout
    samplers = plan.samplers
    lag = plan.settings.rollout.lag
    if not lag or not lag.steps:
        mode = "no lag"
    elif lag.in_flight:
        mode = f"a lag of up to {lag.steps}, with weight updates in flight"
    else:
        mode = f"a fixed lag of {lag.steps}"
    where = f"{samplers.share.workers} x {plan.device} more, on {samplers.share.nodes} node(s)"
    return f"{where} = {samplers.count} x ({samplers.plan.layout}); {mode}"


def _scorer_facts(scorer: Plan) -> dict[str, Any]:
    is_whole = isinstance(scorer.model, Classifier)
    return {
        "model": hub.pinned(scorer.model_name),
        "parameters": scorer.model.parameters,
        "backend": "transformers" if is_whole else scorer.settings.policy.backend.name,
        "precision": scorer.precision,
        "layout": asdict(scorer.layout),
        "max_total_sequence_length": scorer.max_length,
        "train_mb_tokens": scorer.microbatch_tokens,
        "memory_bytes": scoring_bytes(scorer),
    }


def _describe_scorer(scorer: Plan, facts: dict[str, Any]) -> str:
    own = facts["scorers"][scorer.scorer_key]
    parts = own["memory_bytes"]
    lines = [
        f"{scorer.model_name}: {own['parameters'] / 1e6:,.0f}M parameters in {scorer.precision}, on {own['backend']}",
        f"{scorer.layout} on the trainers' devices; a further {sum(parts.values()) / GIB:.1f} GiB ({_in_gib(parts)})",
    ]
    if scorer.scorer_key == REWARD_MODEL:
        lines += facts["reward_model_notes"]
    return ("\n" + " " * LABEL_WIDTH).join(lines)


def _backend_notes(plan: Plan) -> Iterator[str]:
    model = plan.traced
    if not model:
        yield "Megatron"
        if plan.settings.policy.optimizer.optimizer_cpu_offload and plan.device == "cpu":
            yield "The device is the CPU, so optimizer_cpu_offload saves no memory."
        return
    yield "DTensor (FSDP2), on the code that comes with the model" if model.runs_remote_code else "DTensor (FSDP2)"
    if model.why_not_megatron:
        cause = model.why_not_megatron.partition("; ")[0].removesuffix(".")  # without the list of what it does take
        yield f"The Megatron backend cannot take this model. {cause}."
    if model.why_plain:
        yield f"It runs the plain way, with no packing and no shared prompts, because {model.why_plain}."
        if plan.settings.rollout:
            uses = "its own cache" if model.own_cache else "the whole sequence again for each token, which is very slow"
            yield f"Sampling uses {uses}."
    else:
        yield "The model passed the probe: samples are packed, prompts are shared, and sampling is paged."
        if plan.device == "cuda" and plan.settings.rollout and model.waits_for_host:
            yield "Its forward pass may wait for the host, so sampling uses no CUDA graphs."
        wants_flash = plan.device == "cuda" and plan.precision == "bfloat16" and plan.kernels.flash_attention
        if wants_flash and not plan.uses_gpu_flash_attention:
            yield "FlashAttention does not take its soft cap or head size, so training attends by matrix multiplies."
    if plan.uses_lora and model.has_experts_interface:
        yield "LoRA leaves its routed experts as they are."
    if plan.offloads and plan.device == "cpu":
        yield "The device is the CPU, so cpu_offload saves no memory."


def _describe_data(plan: Plan, facts: dict[str, Any]) -> str:
    counts = f"{facts['train_rows']:,} rows to train"
    validation_rows = facts["validation_rows"]
    limit = plan.settings.loop.max_val_samples
    if limit and limit < validation_rows:
        counts += f", {limit:,} of {validation_rows:,} to validate"
    elif validation_rows:
        counts += f", {validation_rows:,} to validate"
    dropped = facts["dropped_rows"] + facts["dropped_validation_rows"]
    lines = [
        f"{counts}; {dropped:,} dropped (limit {plan.settings.data.row_limit(plan.max_length):,} tokens)",
        *_source_lines(facts["sources"], plan),
        *facts["tokenizer_notes"],
    ]
    return ("\n" + " " * LABEL_WIDTH).join(lines)


def _describe_steps(plan: Plan, facts: dict[str, Any]) -> str:
    steps = f"{facts['steps']:,}"
    batch = f"{plan.batch_size} {'pairs' if plan.settings.row_format.holds_pairs else 'rows'}"
    rollout = plan.settings.rollout
    if rollout:
        batch = f"{rollout.num_prompts_per_step} prompts x {rollout.num_generations_per_prompt} samples"
        if rollout.batches_vary and facts["batch_limit"]:
            steps = f"up to {steps}"
    return f"{plan.settings.algorithm}, {steps} x {batch}, microbatches of {plan.microbatch_tokens:,} tokens"


def _describe_padding(plan: Plan, facts: dict[str, Any]) -> str:
    divisor = str(plan.padding.divisor)
    if plan.padding.divisor != plan.layout.least_divisor:
        divisor += f", a multiple of {plan.layout.least_divisor}"
    return (
        f"sequences to {divisor} = {plan.layout.divisor_derivation}; "
        f"microbatches to {plan.padding.microbatch_multiple}; {facts['padding_share']:.1%} of the first step's tokens"
    )


def _source_lines(sources: dict[str, list[dict[str, Any]]], plan: Plan) -> Iterator[str]:
    readers = "the environment and the rewards" if plan.settings.env.environment else "the rewards"
    others = f"not used in the prompt, and given to {readers}" if plan.settings.rollout else "not used"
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
    wants_engine = plan.precision == "bfloat16" and plan.kernels.transformer_engine and not plan.traced
    if wants_engine and not plan.transformer_engine:
        text += ", as Transformer Engine is not installed"
    off = [name for name, is_on in plan.kernels if not is_on or (name == "cuda_graphs" and not plan.uses_graphs)]
    return f"{text}; without {', '.join(off)}" if off else text


def _in_gib(parts: dict[str, int]) -> str:
    return ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items())


def _padding_share(plan: Plan, data: PreparedData) -> float:
    """Returns the share of the first step's tokens that are padding."""
    samples = _first_samples(plan, data)
    real_tokens = 0
    padded_tokens = 0
    for indices in chain.from_iterable(assign_for(plan, samples, plan.settings.row_format.holds_pairs)):
        microbatch = [samples[index] for index in indices]
        if not plan.packs:
            real_tokens += sum(sample.length - 1 for sample in microbatch)
            padded_tokens += pad_rows(microbatch, plan.padding, plan.least_row, plan.max_length).tokens.size
            continue
        real_tokens += sum(len(segment.tokens) for segment in to_segments(microbatch))
        length = 0
        for group in group_by_prompt(microbatch):
            length += sum(segment_lengths([microbatch[index] for index in group], plan.padding))
        padded_tokens += microbatch_length(length, plan.padding, plan.least_microbatch)
    return 1 - real_tokens / padded_tokens


def _first_samples(plan: Plan, data: PreparedData) -> list[Sample]:
    """Returns the first step's samples. Completions that are yet to be sampled are taken at half their limit."""
    rows = DataLoader(plan, len(data.train)).next_batch()
    if plan.settings.row_format.holds_pairs:
        return [sample for group, row in enumerate(rows) for sample in data.train.pair(row, group)]
    if not plan.settings.rollout:
        return [data.train.sample(row) for row in rows]
    samples = []
    for group, prompt_length in enumerate(data.train.lengths[rows].tolist()):
        completion_limit = min(plan.max_new_tokens, plan.max_length - prompt_length)
        length = prompt_length + math.ceil(completion_limit / 2)
        sample = Sample(np.zeros(length, np.int8), np.arange(length) >= prompt_length, group, prompt_length)
        samples += [sample] * plan.settings.rollout.num_generations_per_prompt
    return samples
