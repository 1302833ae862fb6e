"""Searches for settings under which a run fits: on the workers that it has, or else on the fewest that will do."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from nemo_rl_lite.planning.layout import Layout, Share, divisors
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight import memory, model_rules, split
from nemo_rl_lite.preflight.rules import MEGATRON, layout_of, padding_of

NODES = "cluster.num_nodes"
PER_NODE = "cluster.gpus_per_node"
SIZES = (
    "policy.sequence_packing.train_mb_tokens",
    "policy.generation.kv_cache_tokens",
    "policy.generation.recurrent_states",
    "policy.make_sequence_length_divisible_by",
)
"""The plan chooses these when they are unset."""
USUAL_NODE_GPUS = 8
MAX_WORKERS = 4096
MIN_CP_TOKENS = 1024
"""The fewest tokens of the longest sequence that a CP rank should get. Fewer are not worth gathering keys for."""

type Changes = dict[str, Any]
"""Values by the dotted keys of settings."""


def find_fitting_changes(plan: Plan, max_bytes: float) -> Changes | None:
    """The changes after which a worker needs at most `room` bytes. None if the search finds none."""
    unset = dict.fromkeys(key for key in SIZES if plan.settings.at(key) is not None)
    changes = unset if _fits(plan, unset, max_bytes) else _on_fewest_workers(plan, unset, max_bytes)
    if changes is None:
        return None
    for key in unset:  # the user's own sizes stay where they can
        fewer = {other: value for other, value in changes.items() if other != key}
        if _fits(plan, fewer, max_bytes):
            changes = fewer
    return {key: value for key, value in changes.items() if value != plan.settings.at(key)}


def workers_after(plan: Plan, changes: Changes) -> int:
    return changes.get(NODES, plan.settings.cluster.num_nodes) * changes.get(PER_NODE, plan.workers_per_node)


def _trainers_after(plan: Plan, changes: Changes) -> Share:
    return split.shares(plan.settings.with_values(changes), changes.get(PER_NODE, plan.workers_per_node))[0]


def _on_fewest_workers(plan: Plan, unset: Changes, max_bytes: float) -> Changes | None:
    clusters = [unset | cluster for cluster in _clusters(plan)]
    if plan.samplers and plan.settings.at(split.SAMPLER_NODES) == plan.settings.cluster.num_nodes:
        # They have a part of every node, and would otherwise have a part of only some.
        clusters = [cluster | {split.SAMPLER_NODES: cluster[NODES]} for cluster in clusters]
    # Powers of two suit most models, so they show quickly whether anything fits, and where the search can end.
    node_counts = (_trainers_after(plan, cluster).nodes for cluster in clusters)
    round_ones = (at for at, nodes in enumerate(node_counts) if at == 0 or nodes.bit_count() == 1)
    last = next((at for at in round_ones if _simplest(plan, clusters[at], max_bytes)), None)
    if last is None:
        return None
    for cluster in clusters[: last + 1]:
        if tight := _simplest(plan, cluster, max_bytes):
            return _simplest(plan, cluster, min(max_bytes, memory.usable_bytes(plan))) or tight
    raise AssertionError("The last of them fits.")


def _clusters(plan: Plan) -> Iterator[Changes]:
    """The run's own, and then ever larger ones. On CPU, more workers on a node would only share its memory."""
    nodes = plan.settings.cluster.num_nodes
    per_node = plan.workers_per_node
    if nodes == 1 and plan.device == "cuda":
        yield from ({NODES: 1, PER_NODE: count} for count in range(per_node, USUAL_NODE_GPUS))
        per_node = max(per_node, USUAL_NODE_GPUS)
    for count in range(nodes, max(nodes, MAX_WORKERS // per_node) + 1):
        yield {NODES: count, PER_NODE: per_node}


@dataclass(frozen=True)
class _Candidate:
    """A choice of TP, CP, PP and recompute, with its layouts in order of rising EP."""

    recompute: bool
    layouts: list[Layout]

    @property
    def cost(self) -> tuple[float, int, int]:
        layout = self.layouts[0]
        passes = 4 / 3 if self.recompute else 1
        return layout.tp * layout.cp * layout.pp * passes, layout.pp, layout.cp


def _simplest(plan: Plan, cluster: Changes, max_bytes: float) -> Changes | None:
    """Returns the layout on this cluster that fits and splits least, and so trains fastest."""
    if _min_state_bytes(plan) > max_bytes * _trainers_after(plan, cluster).workers:
        return None
    key = plan.settings.policy.backend.recompute
    by_recompute = {recompute: _changed(plan, cluster | {key: recompute}) for recompute in (False, True)}
    for candidate in sorted(_candidates(by_recompute[True], max_bytes), key=lambda candidate: candidate.cost):
        base = by_recompute[candidate.recompute]
        if not _may_fit(_with_layout(base, candidate.layouts[-1]), max_bytes):
            continue
        for layout in candidate.layouts:
            changes = _as_changes(plan, layout) | {key: candidate.recompute} | cluster
            if _may_fit(_with_layout(base, layout), max_bytes) and _fits(plan, changes, max_bytes):
                return changes
    return None


def _candidates(plan: Plan, max_bytes: float) -> Iterator[_Candidate]:
    """`plan` has recompute on, and its settings give the cluster."""
    assert plan.settings.cluster.gpus_per_node
    trainers, _ = split.shares(plan.settings, plan.settings.cluster.gpus_per_node)
    workers = trainers.workers
    experts = plan.model.experts.count if plan.model.experts else 1
    for tp, pp in product(divisors(trainers.per_node), divisors(workers)):  # TP stays within a node
        if workers % (tp * pp) or pp > (1 if plan.traced else plan.model.layers):
            continue
        replicas = workers // (tp * pp)
        eps = [ep for ep in divisors(workers // pp) if experts % ep == 0]
        cps = [cp for cp in divisors(replicas) if cp == 1 or (plan.packs and plan.max_length // cp >= MIN_CP_TOKENS)]
        sp = tp > 1 and not plan.traced  # there, only a check on the workers shows whether a model takes it
        # Recompute and more EP always save memory. So does more CP, once there is any.
        leanest = (Layout(tp, cp, replicas // cp, sp, pp, eps[-1]) for cp in {1, cps[-1]})
        if not any(_may_fit(_with_layout(plan, layout), max_bytes) for layout in leanest):
            continue
        for cp, recompute in product(cps, (False, True)):
            yield _Candidate(recompute, [Layout(tp, cp, replicas // cp, sp, pp, ep) for ep in eps])


def _fits(plan: Plan, changes: Changes, max_bytes: float) -> bool:
    """Whether the changed settings would pass the rules and the memory estimate."""
    changed = _changed(plan, changes)
    settings = changed.settings
    layout = layout_of(settings, _trainers_after(plan, changes).workers)
    divisor = settings.policy.make_sequence_length_divisible_by
    if (divisor and divisor % layout.least_divisor) or any(model_rules.check_model(settings, plan.model)):
        return False
    changed = memory.with_sizes(replace(_with_layout(changed, layout), kv_cache_tokens=0))
    budget = settings.policy.sequence_packing.train_mb_tokens
    if budget and budget < changed.padding.microbatch_multiple:
        return False
    return memory.peak_bytes(changed) <= max_bytes


def _min_state_bytes(plan: Plan) -> int:
    """Returns the weights, gradients and optimizer state over all workers, if none repeats another's."""
    if plan.offloads:
        return 0
    if plan.trains and not plan.uses_lora:
        return (8 if plan.offloads_moments else 16) * plan.model.parameters
    return plan.dtype_bytes * plan.model.parameters


def _may_fit(plan: Plan, max_bytes: float) -> bool:
    """Quicker than `_fits`: it ends at the first stage that is too large."""
    for stage in memory.stages_of(plan):
        if stage.state() > max_bytes or (plan.trains and sum(stage.training().values()) > max_bytes):
            return False
        if plan.samples and sum(stage.sampling().values()) > max_bytes:
            return False
    return True


def _with_layout(plan: Plan, layout: Layout) -> Plan:
    """Returns the plan in this layout, with the smallest microbatch and KV cache."""
    padding = padding_of(plan.settings, layout)
    cache = memory.least_cache_tokens(plan)
    states = memory.LEAST_STATES if plan.model.recurrent else 0
    plan = replace(plan, keeps_layers_gathered=False)
    return replace(plan, layout=layout, padding=padding, microbatch_tokens=0, kv_cache_tokens=cache, state_slots=states)


def _as_changes(plan: Plan, layout: Layout) -> Changes:
    keys = plan.settings.policy.backend
    return {
        keys.tp: layout.tp,
        keys.sp: layout.sp,
        keys.cp: layout.cp,
        f"{MEGATRON}.pipeline_model_parallel_size": layout.pp,
        f"{MEGATRON}.expert_model_parallel_size": layout.ep,
    }


def _changed(plan: Plan, changes: Changes) -> Plan:
    return replace(plan, settings=plan.settings.with_values(changes))
