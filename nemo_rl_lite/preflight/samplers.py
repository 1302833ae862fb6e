"""Plans the samplers that run apart from the trainers. Each is a small job of its own that does not train."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from nemo_rl_lite.config.policy import MEGATRON_BACKEND
from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.errors import ConfigIssue
from nemo_rl_lite.models.architecture import Architecture
from nemo_rl_lite.planning.layout import Share, divisors
from nemo_rl_lite.planning.plan import Plan, Samplers
from nemo_rl_lite.preflight import memory, model_rules
from nemo_rl_lite.preflight.rules import MEGATRON, padding_of
from nemo_rl_lite.preflight.split import SAMPLER_NODES, SAMPLERS_PER_NODE, sampler_layout

TP = "policy.generation.tensor_parallel_size"
PP = "policy.generation.pipeline_parallel_size"
EP = "policy.generation.expert_parallel_size"
CACHE_SIZES = ("policy.generation.kv_cache_tokens", "policy.generation.recurrent_states")


def plan_samplers(plan: Plan, share: Share) -> Samplers:
    """`plan` is the trainers'."""
    layout = sampler_layout(plan.settings, _has_routed_experts(plan.settings, plan.model))
    settings = _as_a_sampler_reads_them(plan.settings, plan.model)
    count = share.workers // layout.world_size
    sampler = replace(
        plan,
        settings=settings,
        layout=layout,
        padding=padding_of(settings, layout),
        trains=False,
        samplers=None,
        scorers={},
        other_workers=plan.total_workers - layout.world_size,
        peers=count,
    )
    return Samplers(memory.with_sizes(sampler), count, share)


def check_model(settings: Settings, model: Architecture) -> Iterator[ConfigIssue]:
    """Holds the samplers' layout to the rules that the trainers' has, under the samplers' own keys."""
    own_keys = {backend_key: key for key, backend_key in _backend_keys(settings).items()}
    for issue in model_rules.check_model(_as_a_sampler_reads_them(settings, model), model):
        if issue.key in own_keys:
            key = own_keys[issue.key]
            yield replace(issue, key=key, fix=issue.fix.replace(issue.key, key))


def check_fit(plan: Plan) -> Iterator[ConfigIssue]:
    assert plan.samplers
    needed = memory.peak_bytes(plan.samplers.plan)
    room = memory.room_bytes(plan.samplers.plan)
    if needed <= room:
        return
    rule = f"A sampling worker needs about {needed / 2**30:.1f} GiB, and has {room / 2**30:.1f}."
    changes = _fitting_changes(plan, plan.samplers.share)
    if changes:
        key = next(iter(changes))
        yield ConfigIssue(key, plan.settings.at(key), rule, memory.as_overrides(changes))
        return
    key = SAMPLER_NODES if plan.settings.at(SAMPLER_NODES) else SAMPLERS_PER_NODE
    rule += f" No layout fits on the samplers' {plan.samplers.share.workers} worker(s)."
    yield ConfigIssue(key, plan.settings.at(key), rule, "more workers for the samplers, or shorter sequences")


def _fitting_changes(plan: Plan, share: Share) -> dict[str, Any] | None:
    """Returns the changes to the smallest sampler that fits."""
    splits_further = [1] if plan.traced else divisors(share.workers)
    unset = dict.fromkeys(CACHE_SIZES)
    candidates = [
        plan.settings.with_values({TP: tp, PP: pp, EP: ep} | unset)
        for pp, tp, ep in product(splits_further, divisors(share.per_node), splits_further)  # TP stays within a node
    ]
    for settings in sorted(candidates, key=lambda settings: sampler_layout(settings).world_size):
        if share.workers % sampler_layout(settings).world_size or any(check_model(settings, plan.model)):
            continue
        sampler = plan_samplers(replace(plan, settings=settings), share).plan
        if memory.peak_bytes(sampler) <= memory.usable_bytes(sampler):
            return {key: settings.at(key) for key in (TP, PP, EP, *unset) if settings.at(key) != plan.settings.at(key)}
    return None


def _as_a_sampler_reads_them(settings: Settings, model: Architecture) -> Settings:
    """Returns the settings with the samplers' layout in the trainers' place, and without what only training uses."""
    backend = settings.policy.backend
    layout = {backend_key: settings.at(key) for key, backend_key in _backend_keys(settings).items()}
    return settings.with_values(
        {
            **layout,
            backend.cp: 1,
            backend.sp: sampler_layout(settings, _has_routed_experts(settings, model)).sp,
            backend.recompute: False,
            f"{MEGATRON}.fp8_cfg.enabled": False,
            "policy.dtensor_cfg.cpu_offload": False,
            "policy.make_sequence_length_divisible_by": None,
            "policy.sequence_packing.train_mb_tokens": None,
        }
    )


def _backend_keys(settings: Settings) -> dict[str, str]:
    backend = settings.policy.backend
    if backend is not MEGATRON_BACKEND:
        return {TP: backend.tp}
    return {
        TP: backend.tp,
        PP: f"{MEGATRON}.pipeline_model_parallel_size",
        EP: f"{MEGATRON}.expert_model_parallel_size",
    }


def _has_routed_experts(settings: Settings, model: Architecture) -> bool:
    """Megatron's experts need SP under TP."""
    return settings.policy.backend is MEGATRON_BACKEND and bool(model.experts)
