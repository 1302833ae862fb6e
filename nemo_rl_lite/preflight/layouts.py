"""Searches for settings under which a run fits: on the workers that it has, or else on the fewest that will do."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from pydantic import BaseModel

from nemo_rl_lite.planning.layout import Layout, Padding
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight import memory, model_rules
from nemo_rl_lite.preflight.memory_model import stages_of
from nemo_rl_lite.preflight.rules import MEGATRON, layout_of

NODES, PER_NODE = "cluster.num_nodes", "cluster.gpus_per_node"
RECOMPUTE = f"{MEGATRON}.activation_checkpointing"
SIZES = (
    "policy.sequence_packing.train_mb_tokens",
    "policy.generation.kv_cache_tokens",
    "policy.make_sequence_length_divisible_by",
)
"""These choose themselves when they are unset."""
USUAL_NODE_GPUS = 8
MOST_WORKERS = 4096
LEAST_CP_TOKENS = 1024
"""Of the longest row, for each CP rank. Less is not worth gathering keys for."""

type Changes = dict[str, Any]
"""Values by the dotted keys of settings."""


def that_fit(plan: Plan, room: float) -> Changes | None:
    """The changes after which a worker needs at most `room` bytes. None if the search finds none."""
    unset = dict.fromkeys(key for key in SIZES if plan.settings.at(key) is not None)
    changes = unset if _fits(plan, unset, room) else _on_fewest_workers(plan, unset, room)
    if changes is None:
        return None
    for key in unset:  # the user's own sizes stay where they can
        if _fits(plan, fewer := {other: value for other, value in changes.items() if other != key}, room):
            changes = fewer
    return {key: value for key, value in changes.items() if value != plan.settings.at(key)}


def workers_after(plan: Plan, changes: Changes) -> int:
    return changes.get(NODES, plan.settings.cluster.num_nodes) * changes.get(PER_NODE, plan.workers_per_node)


def _on_fewest_workers(plan: Plan, unset: Changes, room: float) -> Changes | None:
    clusters = [unset | cluster for cluster in _clusters(plan)]
    # Powers of two suit most models, so they show quickly whether anything fits, and where the search can end.
    round_ones = (at for at, cluster in enumerate(clusters) if at == 0 or cluster[NODES].bit_count() == 1)
    last = next((at for at in round_ones if _simplest(plan, clusters[at], room)), None)
    if last is None:
        return None
    for cluster in clusters[: last + 1]:
        if tight := _simplest(plan, cluster, room):
            return _simplest(plan, cluster, min(room, memory.usable_bytes(plan))) or tight
    raise AssertionError("The last of them fits.")


def _clusters(plan: Plan) -> Iterator[Changes]:
    """The run's own, and then ever larger ones. On CPU, more workers on a node would only share its memory."""
    nodes, per_node = plan.settings.cluster.num_nodes, plan.workers_per_node
    if nodes == 1 and plan.device == "cuda":
        yield from ({NODES: 1, PER_NODE: count} for count in range(per_node, USUAL_NODE_GPUS))
        per_node = max(per_node, USUAL_NODE_GPUS)
    for count in range(nodes, max(nodes, MOST_WORKERS // per_node) + 1):
        yield {NODES: count, PER_NODE: per_node}


def _simplest(plan: Plan, cluster: Changes, room: float) -> Changes | None:
    """The layout on this cluster that splits least, and so trains fastest."""
    workers, found = workers_after(plan, cluster), []
    if _least_state(plan) > room * workers:
        return None
    bases = {recompute: _changed(plan, cluster | {RECOMPUTE: recompute}) for recompute in (False, True)}
    experts = plan.model.experts.count if plan.model.experts else 1
    for tp, pp in product(_divisors(cluster[PER_NODE]), _divisors(workers)):  # TP stays within a node
        if workers % (tp * pp) or pp > plan.model.layers:
            continue
        replicas = workers // (tp * pp)
        eps = [ep for ep in _divisors(workers // pp) if experts % ep == 0]
        cps = [cp for cp in _divisors(replicas) if cp == 1 or plan.max_length // cp >= LEAST_CP_TOKENS]
        # Recompute and more EP always save memory. So does more CP, once there is any.
        leanest = (Layout(tp, cp, replicas // cp, tp > 1, pp, eps[-1]) for cp in {1, cps[-1]})
        if not any(_may_fit(_laid_out(bases[True], layout), room) for layout in leanest):
            continue
        for cp, recompute in product(cps, bases):
            cost = tp * cp * pp * (4 / 3 if recompute else 1), pp, cp
            found.append((cost, recompute, [Layout(tp, cp, replicas // cp, tp > 1, pp, ep) for ep in eps]))
    for _, recompute, by_ep in sorted(found, key=lambda candidate: candidate[0]):
        if not _may_fit(_laid_out(bases[recompute], by_ep[-1]), room):
            continue
        for layout in by_ep:
            changes = _as_changes(layout) | {RECOMPUTE: recompute} | cluster
            if _may_fit(_laid_out(bases[recompute], layout), room) and _fits(plan, changes, room):
                return changes
    return None


def _fits(plan: Plan, changes: Changes, room: float) -> bool:
    """By the rules and the estimate that the changed command would meet."""
    changed = _changed(plan, changes)
    settings = changed.settings
    layout = layout_of(settings, workers_after(plan, changes))
    divisor = settings.policy.make_sequence_length_divisible_by
    if (divisor and divisor % layout.least_divisor) or any(model_rules.check_model(settings, plan.model)):
        return False
    changed = memory.with_sizes(replace(_laid_out(changed, layout), kv_cache_tokens=0))
    budget = settings.policy.sequence_packing.train_mb_tokens
    return not (budget and budget < changed.padding.microbatch_multiple) and memory.peak_bytes(changed) <= room


def _least_state(plan: Plan) -> int:
    """Over all workers, if none repeats another's."""
    weights = 2 if plan.precision == "bfloat16" else 4
    return plan.model.parameters * (16 if plan.trains and not plan.uses_lora else weights)


def _may_fit(plan: Plan, room: float) -> bool:
    """Quicker than `_fits`: it ends at the first stage that is too large."""
    for stage in stages_of(plan):
        if stage.state() > room or (plan.trains and sum(stage.training().values()) > room):
            return False
        if plan.settings.rollout and sum(stage.sampling().values()) > room:
            return False
    return True


def _laid_out(plan: Plan, layout: Layout) -> Plan:
    """With the smallest microbatch and cache."""
    policy = plan.settings.policy
    fp8 = policy.megatron_cfg.fp8_cfg
    padding = Padding.resolve(layout, policy.make_sequence_length_divisible_by, fp8.fp8_recipe if fp8.enabled else None)
    cache = memory.least_cache_tokens(plan)
    return replace(plan, layout=layout, padding=padding, microbatch_tokens=0, kv_cache_tokens=cache)


def _as_changes(layout: Layout) -> Changes:
    return {
        f"{MEGATRON}.tensor_model_parallel_size": layout.tp,
        f"{MEGATRON}.sequence_parallel": layout.sp,
        f"{MEGATRON}.context_parallel_size": layout.cp,
        f"{MEGATRON}.pipeline_model_parallel_size": layout.pp,
        f"{MEGATRON}.expert_model_parallel_size": layout.ep,
    }


def _changed(plan: Plan, changes: Changes) -> Plan:
    settings = plan.settings
    for key, value in changes.items():
        settings = _with_value(settings, key, value)
    return replace(plan, settings=settings)


def _with_value[Section: BaseModel](section: Section, key: str, value: Any) -> Section:
    name, _, rest = key.partition(".")
    return section.model_copy(update={name: _with_value(getattr(section, name), rest, value) if rest else value})


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
