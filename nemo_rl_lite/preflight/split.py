"""How the cluster's workers are split between the trainers and any samplers apart from them."""

from collections.abc import Iterator, Mapping
from math import gcd, lcm

from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.errors import ConfigIssue
from nemo_rl_lite.planning.layout import Layout, Share
from nemo_rl_lite.preflight import memory
from nemo_rl_lite.preflight.rules import layout_of

SAMPLER_NODES = "policy.generation.colocated.resources.num_nodes"
SAMPLERS_PER_NODE = "policy.generation.colocated.resources.gpus_per_node"


def shares(settings: Settings, per_node: int) -> tuple[Share, Share | None]:
    """Returns the trainers' workers and the samplers'. These take the last nodes, or else a part of every node."""
    nodes = settings.cluster.num_nodes
    if not settings.samples_apart:
        return Share(nodes, per_node), None
    resources = settings.policy.generation.colocated.resources
    samplers = Share(resources.num_nodes or nodes, resources.gpus_per_node or per_node)
    if samplers.nodes < nodes:
        trainers = Share(nodes - samplers.nodes, per_node)
        return trainers, Share(samplers.nodes, samplers.per_node, first_node=trainers.nodes)
    return Share(nodes, per_node - samplers.per_node), samplers


def sampler_layout(settings: Settings, has_experts: bool = False) -> Layout:
    """Returns the layout of one sampler: the fewest ranks that need no others."""
    generation = settings.policy.generation
    tp = generation.tensor_parallel_size
    ep = generation.expert_parallel_size
    return Layout(tp=tp, dp=lcm(tp, ep) // tp, sp=tp > 1 and has_experts, pp=generation.pipeline_parallel_size, ep=ep)


def min_workers_per_node(settings: Settings) -> int:
    trainers, samplers = shares(settings, per_node=1)
    for_trainers = _least_per_node(_trainer_multiple(settings), trainers.nodes)
    if not samplers:
        return for_trainers
    given = settings.at(SAMPLERS_PER_NODE)
    for_samplers = given or _least_per_node(sampler_layout(settings).world_size, samplers.nodes)
    if samplers.first_node:
        return given or lcm(for_trainers, for_samplers)
    return for_trainers + for_samplers


def check_split(settings: Settings, per_node: int) -> Iterator[ConfigIssue]:
    trainers, samplers = shares(settings, per_node)
    if not samplers:
        if trainers.workers % _trainer_multiple(settings):
            key = "cluster.gpus_per_node"
            fix = f"{key}={min_workers_per_node(settings)}"
            yield ConfigIssue(key, per_node, _not_a_multiple(settings, trainers, "workers"), fix)
        return
    rule = _broken_rule(settings, per_node)
    if rule:
        is_about_nodes = settings.at(SAMPLER_NODES) or (
            settings.cluster.num_nodes > 1 and samplers.per_node == per_node
        )
        key = SAMPLER_NODES if is_about_nodes else SAMPLERS_PER_NODE
        yield ConfigIssue(key, settings.at(key), rule, _working_split(settings, per_node, samplers.workers))


def possible_splits(settings: Settings, per_node: int) -> dict[int, str]:
    """Returns the overrides for each number of sampling workers that leaves both layouts whole."""
    nodes = settings.cluster.num_nodes
    candidates = [{SAMPLER_NODES: None, SAMPLERS_PER_NODE: count} for count in range(1, per_node)]
    candidates += [{SAMPLER_NODES: count, SAMPLERS_PER_NODE: None} for count in range(1, nodes)]  # these win
    splits = {}
    for changes in candidates:
        changed = settings.with_values(changes)
        _, samplers = shares(changed, per_node)
        if samplers and not _broken_rule(changed, per_node):
            splits[samplers.workers] = _as_overrides(settings, changes)
    return splits


def _broken_rule(settings: Settings, per_node: int) -> str | None:
    trainers, samplers = shares(settings, per_node)
    assert samplers
    cluster = f"the cluster's {settings.cluster.num_nodes} x {per_node} workers"
    if not settings.at(SAMPLER_NODES) and not settings.at(SAMPLERS_PER_NODE):
        return f"Samplers apart need a share of {cluster}."
    if trainers.workers <= 0 or samplers.nodes > settings.cluster.num_nodes or samplers.per_node > per_node:
        return f"The samplers' {samplers} workers are taken out of {cluster}, and must leave some to train."
    if samplers.first_node and samplers.per_node < per_node:
        return f"The samplers take whole nodes, or else a part of every node. {samplers} of {cluster} is neither."
    size = sampler_layout(settings).world_size
    if samplers.workers % size:
        return (
            f"{samplers.workers} sampling workers ({samplers}) are not a multiple of their lcm(TP, EP) x PP = {size}."
        )
    if trainers.workers % _trainer_multiple(settings):
        return _not_a_multiple(settings, trainers, "training workers")
    return None


def _working_split(settings: Settings, per_node: int, wanted: int) -> str:
    splits = possible_splits(settings, per_node)
    if not splits:
        one_sampler = _least_per_node(sampler_layout(settings).world_size, settings.cluster.num_nodes)
        changes = {SAMPLER_NODES: None, SAMPLERS_PER_NODE: one_sampler}
        changes["cluster.gpus_per_node"] = min_workers_per_node(settings.with_values(changes))
        return _as_overrides(settings, changes)
    total = settings.cluster.num_nodes * per_node
    goal = wanted if wanted < total else total / 2
    return splits[min(splits, key=lambda workers: abs(workers - goal))]


def _as_overrides(settings: Settings, changes: Mapping[str, int | None]) -> str:
    """Leaves out what would unset a key that is not set."""
    return memory.as_overrides({key: value for key, value in changes.items() if value or settings.at(key)})


def _trainer_multiple(settings: Settings) -> int:
    return lcm(_policy_multiple(settings), *(scorer.least_workers for scorer in settings.scorers.values()))


def _policy_multiple(settings: Settings) -> int:
    layout = layout_of(settings)
    return lcm(layout.tp * layout.cp, layout.ep) * layout.pp


def _least_per_node(multiple: int, nodes: int) -> int:
    return multiple // gcd(multiple, nodes)


def _not_a_multiple(settings: Settings, share: Share, kind: str) -> str:
    for key, scorer in settings.scorers.items():
        if share.workers % scorer.least_workers:
            needed = f"the {scorer.least_workers} that the layout under {key} takes"
            return f"{share.workers} {kind} ({share}) are not a multiple of {needed}."
    layout = layout_of(settings)
    formula = "TP x CP" if layout.ep == 1 else "lcm(TP x CP, EP)"
    if layout.pp > 1:
        formula += " x PP"
    return f"{share.workers} {kind} ({share}) are not a multiple of {formula} = {_policy_multiple(settings)}."
