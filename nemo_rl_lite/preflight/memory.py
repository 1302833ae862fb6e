"""The peak bytes of one worker's tensors in each phase, and the sizes that follow from them.

They depend on the device's total memory and never on what is free, so the same settings give the same Plan.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nemo_rl_lite.errors import ConfigIssue
from nemo_rl_lite.planning.layout import PAGE_TOKENS, pages_for
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight.memory_model import sampled_rows, stages_of

USABLE = {"cuda": 0.85, "cpu": 0.6}
"""The rest is for the libraries, fragmentation and the estimate's own error; on CPU, for the driver too."""
RESERVED = {"cuda": 2 * 2**30, "cpu": 0}
"""What CUDA and NCCL take in any case. A run that needs more than the rest is refused."""
ENOUGH_TOKENS = {"cuda": 16384, "cpu": 1024}
"""For each CP rank. A larger microbatch is no faster."""
LEAST_ROWS = 64
"""The cache holds this many rows even if a step has fewer, for validation's sake."""


def training_bytes(plan: Plan) -> dict[str, int]:
    """On the pipeline stage that needs most."""
    return max((stage.training() for stage in stages_of(plan)), key=_sum) if plan.trains else {}


def sampling_bytes(plan: Plan) -> dict[str, int]:
    return max((stage.sampling() for stage in stages_of(plan)), key=_sum) if plan.settings.rollout else {}


def peak_bytes(plan: Plan) -> int:
    return max(_total(plan, "training"), _total(plan, "sampling"))


def usable_bytes(plan: Plan) -> float:
    return USABLE[plan.device] * plan.device_memory


def least_cache_tokens(plan: Plan) -> int:
    return (plan.page_table_width + 1) * PAGE_TOKENS


def with_sizes(plan: Plan) -> Plan:
    """Chooses the microbatch and the cache where the user has not."""
    policy, multiple = plan.settings.policy, plan.padding.microbatch_multiple
    plan, usable = replace(plan, keeps_cache=False), usable_bytes(plan)
    budget = policy.sequence_packing.train_mb_tokens
    if budget is None:
        budget = ENOUGH_TOKENS[plan.device] * plan.layout.cp
        while budget > plan.longest_row_tokens and _total(replace(plan, microbatch_tokens=budget), "training") > usable:
            budget = budget * 7 // 8
    plan = replace(plan, microbatch_tokens=max(1, budget // multiple) * multiple)
    if not plan.settings.rollout:
        return plan
    room = min(int(usable - _sum(stage.sampling())) // stage.cache_token for stage in stages_of(plan))
    cache = policy.generation.kv_cache_tokens or max(least_cache_tokens(plan), min(room, _wanted_cache_tokens(plan)))
    plan = replace(plan, kv_cache_tokens=cache // PAGE_TOKENS * PAGE_TOKENS)
    keeping = replace(plan, keeps_cache=True)
    return keeping if plan.device == "cuda" and peak_bytes(keeping) <= usable else plan


def check_fit(plan: Plan) -> Iterator[ConfigIssue]:
    phase = max(("training", "sampling"), key=lambda phase: _total(plan, phase))
    needed, room = _total(plan, phase), plan.device_memory - RESERVED[plan.device]
    if needed <= room:
        return
    from nemo_rl_lite.preflight import layouts

    rule = f"A worker needs about {needed / 2**30:.1f} GiB for {phase}, and has {room / 2**30:.1f}."
    if not (changes := layouts.that_fit(plan, room)):
        key = "policy.max_total_sequence_length"
        rule += f" No layout was found that fits, with up to {layouts.MOST_WORKERS} workers."
        yield ConfigIssue(key, plan.max_length, rule, "a lower value, a smaller model, or devices with more memory")
        return
    if (workers := layouts.workers_after(plan, changes)) > plan.layout.world_size:
        kind = "GPUs" if plan.device == "cuda" else "workers"
        rule += f" No layout fits on {plan.layout.world_size}: it takes at least {workers} {kind}."
    key = next(iter(changes))
    yield ConfigIssue(key, plan.settings.at(key), rule, _as_overrides(changes))


def what_to_lower(plan: Plan, phase: str) -> tuple[str, object]:
    """For a worker that has run out of memory: a setting that would save much of it, and a value for it."""
    from nemo_rl_lite.preflight import layouts

    megatron, layout, prefix = plan.settings.policy.megatron_cfg, plan.layout, "policy.megatron_cfg"
    is_state_too_large = any(stage.state() > usable_bytes(plan) for stage in stages_of(plan))
    if is_state_too_large and (changes := layouts.that_fit(plan, usable_bytes(plan))):
        key, _, value_and_others = _as_overrides(changes).partition("=")
        return key, value_and_others
    if phase == "sampling" and plan.kv_cache_tokens > least_cache_tokens(plan):
        return "policy.generation.kv_cache_tokens", max(least_cache_tokens(plan), plan.kv_cache_tokens // 2)
    if plan.microbatch_tokens > plan.longest_row_tokens:
        return "policy.sequence_packing.train_mb_tokens", max(plan.longest_row_tokens, plan.microbatch_tokens // 2)
    if phase == "training" and not megatron.activation_checkpointing:
        return f"{prefix}.activation_checkpointing", "true"
    more_ranks = f"{prefix}.context_parallel_size={2 * layout.cp}"
    return "policy.max_total_sequence_length", f"{plan.max_length // 2}, or {more_ranks}"


def _as_overrides(changes: dict[str, Any]) -> str:
    return " ".join(f"{key}={json.dumps(value)}" for key, value in changes.items())


def _total(plan: Plan, phase: str) -> int:
    return _sum((training_bytes if phase == "training" else sampling_bytes)(plan))


def _sum(parts: dict[str, int]) -> int:
    return sum(parts.values())


def _wanted_cache_tokens(plan: Plan) -> int:
    """Enough for all of a step's rows at full length."""
    rollout = plan.settings.rollout
    assert rollout
    rows = max(LEAST_ROWS, sampled_rows(plan))
    own = plan.max_new_tokens if rollout.max_rollout_turns == 1 else plan.max_length
    prompts = rows // rollout.num_generations_per_prompt + 1
    return PAGE_TOKENS * (
        1 + prompts * pages_for(plan.max_length) + rows * (pages_for(own + plan.decode_steps_per_sync) + 2)
    )
