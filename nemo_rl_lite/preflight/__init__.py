"""Turns settings into a Plan, or into a list of all that is wrong with them. Needs no GPU, weights or Ray."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nemo_rl_lite.data.checks import check_data
from nemo_rl_lite.errors import ConfigIssue, SettingsError
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight import backend_choice, env_rules, memory, model_rules, rules, samplers, scorers, split
from nemo_rl_lite.preflight.hardware import find_hardware
from nemo_rl_lite.preflight.host_checks import check_host
from nemo_rl_lite.preflight.schema import as_typed, parse_settings

DEFAULT_BATCH_SIZE = 32


def make_plan(given: Mapping[str, Any], with_data: bool = True, trains: bool = True) -> Plan:
    """`given` is nested like `Settings`. Without data, nothing is asked of `data.train` or of the rewards."""
    settings, malformed = parse_settings(given)
    choice = backend_choice.choose_backend(settings)
    settings = choice.settings
    hardware, issues = find_hardware(settings)
    model, unreadable = choice.read_model(hardware.precision)
    issues += [*unreadable, *rules.check_settings(settings), *env_rules.check_settings(settings), *check_host(settings)]
    if with_data:
        issues += [*check_data(settings), *env_rules.check_code(settings)]
    max_length = settings.policy.max_total_sequence_length or rules.DEFAULT_MAX_LENGTH
    if model:
        max_length = min(max_length, model.max_length)
        issues += model_rules.check_model(settings, model)
        if settings.samples_apart:
            issues += samplers.check_model(settings, model)
    read_scorers, scorer_issues = scorers.read(settings, hardware, max_length)
    issues = [as_typed(issue, given) for issue in issues] + scorer_issues
    # A malformed value was replaced by its default, of which no more need be said.
    malformed_keys = {issue.key for issue in malformed}
    _raise_if_any(malformed + [issue for issue in issues if issue.key not in malformed_keys])
    assert model and settings.policy.model_name

    policy = settings.policy
    trainer_share, sampler_share = split.shares(settings, hardware.workers_per_node)
    layout = rules.layout_of(settings, trainer_share.workers)
    default_batch_size = settings.rollout.samples_per_step if settings.rollout else DEFAULT_BATCH_SIZE
    plan = Plan(
        settings=settings,
        model_name=settings.policy.model_name,
        model=model,
        device=hardware.device,
        device_memory=hardware.memory,
        precision=hardware.precision,
        transformer_engine=hardware.transformer_engine,
        layout=layout,
        padding=rules.padding_of(settings, layout),
        max_length=max_length,
        batch_size=policy.train_global_batch_size or default_batch_size,
        microbatch_tokens=0,
        kv_cache_tokens=0,
        trains=trains,
        triton=hardware.triton,
        has_fla=hardware.has_fla,
        other_workers=sampler_share.workers if sampler_share else 0,
    )
    if sampler_share:
        plan = replace(plan, samplers=samplers.plan_samplers(plan, sampler_share))
    plan = replace(plan, scorers={scorer.key: scorers.plan_scorer(plan, scorer) for scorer in read_scorers})
    plan = memory.with_sizes(plan)
    issues = list(scorers.check_fit(plan)) or list(model_rules.check_sizes(plan))
    if plan.samplers:
        issues += samplers.check_fit(plan)
    _raise_if_any(issues)
    return plan


def _raise_if_any(issues: list[ConfigIssue]) -> None:
    if issues:
        raise SettingsError(issues)
