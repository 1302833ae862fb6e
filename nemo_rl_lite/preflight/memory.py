"""The peak bytes of one worker's tensors in each phase, and the sizes that follow from them.

They depend on the device's total memory and never on what is free, so the same settings give the same Plan.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nemo_rl_lite.errors import ConfigIssue
from nemo_rl_lite.models.classifier import Classifier
from nemo_rl_lite.planning.layout import PAGE_TOKENS, pages_for
from nemo_rl_lite.planning.plan import FLOAT32_BYTES, Plan
from nemo_rl_lite.preflight.dtensor_memory import FsdpWorker
from nemo_rl_lite.preflight.memory_model import Stage

USABLE = {"cuda": 0.85, "cpu": 0.6}
"""The rest is for the libraries, fragmentation and the estimate's own error; on CPU, for the driver too."""
RESERVED = {"cuda": 2 * 2**30, "cpu": 0}
"""What CUDA and NCCL take in any case. A run that needs more than the rest is refused."""
SATURATING_TOKENS = {"cuda": 16384, "cpu": 1024}
"""The tokens for each CP rank beyond which a larger microbatch is no faster."""
SCORING_TOKENS = {"cuda": 8192, "cpu": 1024}
"""The same for a scorer, whose memory the trainer would lack."""
MIN_CACHED_SEQUENCES = 64
"""The KV cache holds this many sequences even if a step has fewer, for validation's sake."""
LEAST_STATES = 2
"""A prompt's and a sequence's."""


def stages_of(plan: Plan) -> list[Stage | FsdpWorker]:
    """Returns the estimate for a worker of each pipeline stage."""
    if plan.traced:
        return [FsdpWorker(plan, plan.traced)]
    return [Stage(plan, at, layers) for at, layers in enumerate(plan.layout.stages(plan.model.layers))]


def training_bytes(plan: Plan) -> dict[str, int]:
    """Returns the bytes by purpose, on the pipeline stage that needs most."""
    return max((stage.training() for stage in stages_of(plan)), key=_sum) if plan.trains else {}


def sampling_bytes(plan: Plan) -> dict[str, int]:
    return max((stage.sampling() for stage in stages_of(plan)), key=_sum) if plan.samples else {}


def scoring_bytes(plan: Plan) -> dict[str, int]:
    """Returns the same for a scorer's plan."""
    model = plan.model
    if not isinstance(model, Classifier):
        return max((stage.scoring() for stage in stages_of(plan)), key=_sum)
    attention_scores = 3 * FLOAT32_BYTES * model.heads * plan.max_length
    per_token = plan.dtype_bytes * (3 * model.mlp_size + 8 * model.hidden_size) + attention_scores
    return {"weights": plan.dtype_bytes * model.parameters, "activations": plan.largest_microbatch * per_token}


def scorers_bytes(plan: Plan) -> int:
    """Returns what the scorers take of each trainer's device. Each is a process that keeps its memory."""
    return sum(peak_bytes(scorer) + RESERVED[plan.device] for scorer in plan.scorers.values())


def peak_bytes(plan: Plan) -> int:
    if plan.scorer_key:
        return _sum(scoring_bytes(plan))
    return max(_total(plan, "training"), _total(plan, "sampling"))


def usable_bytes(plan: Plan) -> float:
    return USABLE[plan.device] * plan.device_memory - scorers_bytes(plan)


def room_bytes(plan: Plan) -> int:
    return plan.device_memory - RESERVED[plan.device] - scorers_bytes(plan)


def least_cache_tokens(plan: Plan) -> int:
    return (plan.page_table_width + 1) * PAGE_TOKENS


def with_sizes(plan: Plan) -> Plan:
    """Chooses the sizes of the microbatch, the KV cache and the state cache where the user has not."""
    plan = replace(plan, keeps_cache=False, keeps_layers_gathered=False)
    plan = replace(plan, microbatch_tokens=_microbatch_tokens(plan))
    if plan.scorer_key:  # all other room is the trainer's
        return plan
    if plan.samples:
        plan = _with_caches(plan)
    gathered = replace(plan, keeps_layers_gathered=True)
    if plan.traced and not plan.offloads and peak_bytes(gathered) <= usable_bytes(plan):
        return gathered
    return plan


def _with_caches(plan: Plan) -> Plan:
    plan = replace(plan, kv_cache_tokens=0, state_slots=0)
    if plan.model.recurrent:
        plan = replace(plan, state_slots=_state_slots(plan))
    plan = replace(plan, kv_cache_tokens=_kv_cache_tokens(plan))
    keeping_cache = replace(plan, keeps_cache=True)
    if plan.device == "cuda" and peak_bytes(keeping_cache) <= usable_bytes(plan):
        return keeping_cache
    return plan


def _microbatch_tokens(plan: Plan) -> int:
    tokens = plan.settings.policy.sequence_packing.train_mb_tokens
    if tokens is None and plan.scorer_key:
        tokens = SCORING_TOKENS[plan.device] * plan.layout.cp
    elif tokens is None:
        tokens = SATURATING_TOKENS[plan.device] * plan.layout.cp
        while tokens > plan.longest_row_tokens:
            if _total(replace(plan, microbatch_tokens=tokens), "training") <= usable_bytes(plan):
                break
            tokens = tokens * 7 // 8
    multiple = plan.padding.microbatch_multiple
    return max(1, tokens // multiple) * multiple


def _kv_cache_tokens(plan: Plan) -> int:
    tokens = plan.settings.policy.generation.kv_cache_tokens
    if not tokens:
        fitting = [
            _room(stage) // stage.cache_bytes_per_token for stage in stages_of(plan) if stage.cache_bytes_per_token
        ]
        tokens = max(least_cache_tokens(plan), min([*fitting, _wanted_cache_tokens(plan)]))
    return tokens // PAGE_TOKENS * PAGE_TOKENS


def _state_slots(plan: Plan) -> int:
    """Where not all that is wanted fits, the states and the KV cache each get the same share of that."""
    generation = plan.settings.policy.generation
    if generation.recurrent_states:
        return generation.recurrent_states
    wanted = sum(_wanted_sequences_and_prompts(plan))
    shares = [1.0]
    for stage in stages_of(plan):
        if not stage.bytes_per_state:
            continue
        states = wanted * stage.bytes_per_state
        if generation.kv_cache_tokens:
            shares.append((_room(stage) - generation.kv_cache_tokens * stage.cache_bytes_per_token) / states)
        else:
            shares.append(_room(stage) / (states + _wanted_cache_tokens(plan) * stage.cache_bytes_per_token))
    return max(LEAST_STATES, int(wanted * min(shares)))


def _room(stage: Stage | FsdpWorker) -> int:
    return int(usable_bytes(stage.plan) - _sum(stage.sampling()))


def check_fit(plan: Plan) -> Iterator[ConfigIssue]:
    phase = max(("training", "sampling"), key=lambda phase: _total(plan, phase))
    needed = _total(plan, phase)
    room = room_bytes(plan)
    if needed <= room:
        return
    from nemo_rl_lite.preflight import layouts

    rule = f"A worker needs about {needed / 2**30:.1f} GiB for {phase}, and has {room / 2**30:.1f}."
    if plan.scorers:
        rule += f" A further {scorers_bytes(plan) / 2**30:.1f} GiB are taken by {' and '.join(plan.scorers)}."
    changes = layouts.find_fitting_changes(plan, room)
    if not changes:
        key = "policy.max_total_sequence_length"
        rule += f" No layout was found that fits, with up to {layouts.MAX_WORKERS} workers."
        yield ConfigIssue(key, plan.max_length, rule, "a lower value, a smaller model, or devices with more memory")
        return
    workers = layouts.workers_after(plan, changes)
    if workers > plan.total_workers:
        kind = "GPUs" if plan.device == "cuda" else "workers"
        rule += f" No layout fits on {plan.total_workers}: it takes at least {workers} {kind}."
    key = next(iter(changes))
    yield ConfigIssue(key, plan.settings.at(key), rule, as_overrides(changes))


def what_to_lower(plan: Plan, phase: str) -> tuple[str, object]:
    """For a worker that has run out of memory: a setting that would save much of it, and a value for it."""
    from nemo_rl_lite.preflight import layouts

    if plan.scorer_key:
        return _what_to_lower_in_a_scorer(plan)
    is_state_too_large = not plan.is_sampler and any(stage.state() > usable_bytes(plan) for stage in stages_of(plan))
    changes = layouts.find_fitting_changes(plan, usable_bytes(plan)) if is_state_too_large else None
    if changes:
        key, _, value_and_others = as_overrides(changes).partition("=")
        return key, value_and_others
    parts = sampling_bytes(plan)
    if phase == "sampling" and plan.state_slots > LEAST_STATES and parts["states"] > parts["KV cache"]:
        return "policy.generation.recurrent_states", max(LEAST_STATES, plan.state_slots // 2)
    if phase == "sampling" and plan.kv_cache_tokens > least_cache_tokens(plan):
        return "policy.generation.kv_cache_tokens", max(least_cache_tokens(plan), plan.kv_cache_tokens // 2)
    if plan.is_sampler:
        return "policy.generation.tensor_parallel_size", 2 * plan.layout.tp
    if plan.microbatch_tokens > plan.longest_row_tokens:
        return "policy.sequence_packing.train_mb_tokens", max(plan.longest_row_tokens, plan.microbatch_tokens // 2)
    backend = plan.settings.policy.backend
    if phase == "training" and not plan.recomputes:
        return backend.recompute, "true"
    more_ranks = f", or {backend.cp}={2 * plan.layout.cp}" if plan.packs else ""
    return "policy.max_total_sequence_length", f"{plan.max_length // 2}{more_ranks}"


def _what_to_lower_in_a_scorer(plan: Plan) -> tuple[str, object]:
    if plan.microbatch_tokens > plan.longest_row_tokens or isinstance(plan.model, Classifier):
        return f"{plan.scorer_key}.sequence_packing.train_mb_tokens", max(plan.max_length, plan.microbatch_tokens // 2)
    return f"{plan.scorer_key}.{plan.settings.policy.backend.tp.removeprefix('policy.')}", 2 * plan.layout.tp


def as_overrides(changes: dict[str, Any]) -> str:
    return " ".join(f"{key}={json.dumps(value)}" for key, value in changes.items())


def _total(plan: Plan, phase: str) -> int:
    parts = training_bytes(plan) if phase == "training" else sampling_bytes(plan)
    return _sum(parts)


def _sum(parts: dict[str, int]) -> int:
    return sum(parts.values())


def _wanted_sequences_and_prompts(plan: Plan) -> tuple[int, int]:
    rollout = plan.settings.rollout
    assert rollout
    sequences = max(MIN_CACHED_SEQUENCES, plan.concurrent_sequences)
    return sequences, sequences // rollout.num_generations_per_prompt + 1


def _wanted_cache_tokens(plan: Plan) -> int:
    """Returns enough for all of a step's sequences at full length."""
    rollout = plan.settings.rollout
    assert rollout
    sequences, prompts = _wanted_sequences_and_prompts(plan)
    if not plan.packs:
        return sequences * plan.max_length
    unshared_tokens = plan.max_new_tokens if rollout.max_rollout_turns == 1 else plan.max_length
    prompt_pages = prompts * pages_for(plan.max_length)
    completion_pages = sequences * (pages_for(unshared_tokens + plan.decode_steps_per_sync) + 2)
    return PAGE_TOKENS * (1 + prompt_pages + completion_pages)
