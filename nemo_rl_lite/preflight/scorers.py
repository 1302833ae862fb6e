"""Plans a teacher or a reward model. Each is a small job that does not train, on the devices of the trainers.

Its settings are moved under `policy`, so that the policy's rules and estimates serve it too.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from nemo_rl_lite.config.policy import MEGATRON_BACKEND
from nemo_rl_lite.config.scorer import REWARD_MODEL, RewardModelConfig, ScorerConfig
from nemo_rl_lite.config.settings import Settings, is_under, leaves
from nemo_rl_lite.data.checks import check_tokenizer
from nemo_rl_lite.errors import ConfigIssue, UserError
from nemo_rl_lite.models import hub
from nemo_rl_lite.models.architecture import Architecture
from nemo_rl_lite.models.classifier import Classifier
from nemo_rl_lite.models.families import read_json
from nemo_rl_lite.models.score_head import is_classifier
from nemo_rl_lite.planning.layout import divisors
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight import backend_choice, memory, model_rules, rules
from nemo_rl_lite.preflight.hardware import Hardware

MAX_LENGTH = "policy.max_total_sequence_length"
PP = f"{rules.MEGATRON}.pipeline_model_parallel_size"
EP = f"{rules.MEGATRON}.expert_model_parallel_size"


@dataclass(frozen=True)
class Scorer:
    """A scorer whose model has been read."""

    key: str
    settings: Settings
    """Its own, under `policy`."""
    model: Architecture


def read(settings: Settings, hardware: Hardware, max_length: int) -> tuple[list[Scorer], list[ConfigIssue]]:
    """`max_length` is the policy's."""
    scorers = []
    issues: list[ConfigIssue] = []
    for key in settings.scorers:
        chooses_length = key == REWARD_MODEL and not settings.env.reward_model.max_total_sequence_length
        scorer, its_issues = _read_one(key, _as_a_policy(settings, key, hardware, max_length), chooses_length)
        issues += _under_own_keys(key, its_issues)
        if scorer:
            scorers.append(scorer)
    return scorers, issues


def plan_scorer(plan: Plan, scorer: Scorer) -> Plan:
    """`plan` is the trainers'."""
    settings = scorer.settings
    layout = rules.layout_of(settings, plan.layout.world_size)
    precision = settings.policy.precision or plan.precision
    is_on_megatron = settings.policy.backend is MEGATRON_BACKEND and not isinstance(scorer.model, Classifier)
    own = replace(
        plan,
        settings=settings,
        model_name=str(settings.policy.model_name),
        model=scorer.model,
        precision=precision,
        transformer_engine=plan.transformer_engine and is_on_megatron and precision == "bfloat16",
        layout=layout,
        padding=rules.padding_of(settings, layout),
        max_length=settings.at(MAX_LENGTH),
        kv_cache_tokens=0,
        state_slots=0,
        trains=False,
        samplers=None,
        scorers={},
        scorer_key=scorer.key,
    )
    return memory.with_sizes(own)


def check_fit(plan: Plan) -> Iterator[ConfigIssue]:
    """Yields an issue if the run does not fit, and a scorer's layout is what should change."""
    for key, scorer in plan.scorers.items():
        yield from _under_own_keys(key, model_rules.check_microbatch(scorer))
    if not plan.scorers or memory.peak_bytes(plan) <= memory.room_bytes(plan):
        return
    key, scorer = max(plan.scorers.items(), key=lambda item: memory.peak_bytes(item[1]))
    taken = memory.peak_bytes(scorer)
    rule = (
        f"A worker needs about {taken / 2**30:.1f} GiB for this model and {memory.peak_bytes(plan) / 2**30:.1f} "
        f"for the policy, and has {plan.device_memory / 2**30:.1f}."
    )
    changes = _fitting_changes(plan, scorer)
    if changes:
        first = next(iter(changes))
        issue = ConfigIssue(first, scorer.settings.at(first), rule, memory.as_overrides(changes))
        yield from _under_own_keys(key, [issue])
    elif taken > plan.device_memory / 2:
        rule += f" No layout of it fits on {plan.layout.world_size} worker(s)."
        yield ConfigIssue(f"{key}.model_name", scorer.model_name, rule, "more workers, or a smaller model")


def _fitting_changes(plan: Plan, scorer: Plan) -> dict[str, Any] | None:
    """Returns the layout that splits the scorer least and leaves the policy room, or else the leanest if that helps."""
    assert scorer.scorer_key
    if isinstance(scorer.model, Classifier):
        return None
    workers = plan.layout.world_size
    further = [1] if scorer.traced else divisors(workers)
    backend = scorer.settings.policy.backend
    layouts = product(divisors(plan.trainer_share.per_node), further, further)  # TP stays within a node
    leanest: tuple[float, dict[str, Any] | None] = (0.5 * memory.peak_bytes(scorer), None)
    for tp, pp, ep in sorted(layouts, key=lambda sizes: (sizes[0] * sizes[1], sizes[1], sizes[2])):
        wanted = {backend.tp: tp, PP: pp, EP: ep}
        settings = _with_sequence_parallel(scorer.settings.with_values(wanted), scorer.model)
        is_whole = workers % (tp * scorer.layout.cp * pp) == 0 and workers % (ep * pp) == 0
        if not is_whole or any(model_rules.check_model(settings, scorer.model)):
            continue
        changes = {key: value for key, value in wanted.items() if value != scorer.settings.at(key)}
        candidate = plan_scorer(plan, Scorer(scorer.scorer_key, settings, scorer.model))
        changed = memory.with_sizes(replace(plan, scorers={**plan.scorers, scorer.scorer_key: candidate}))
        if memory.peak_bytes(changed) <= memory.usable_bytes(changed):
            return changes
        if memory.peak_bytes(candidate) < leanest[0]:
            leanest = (memory.peak_bytes(candidate), changes)
    return leanest[1]


def _as_a_policy(settings: Settings, key: str, hardware: Hardware, max_length: int) -> Settings:
    config: ScorerConfig = settings.at(key)
    is_reward_model = isinstance(config, RewardModelConfig)
    own = {f"policy.{name}": settings.at(f"{key}.{name}") for name in leaves(type(config)) if name != "weight"}
    shared = {name: settings.at(name) for name in ("output_dir", "dry_run", "seed", "cluster", "policy.kernels")}
    shared |= {"data.cache_dir": settings.data.cache_dir, "data.fast_cache_load": settings.data.fast_cache_load}
    shared |= {"algorithm": "rm" if is_reward_model else "sft", "checkpointing.enabled": False}
    resolved = {
        "policy.precision": config.precision or hardware.precision,
        MAX_LENGTH: own.get(MAX_LENGTH) or (2 if is_reward_model else 1) * max_length,
    }
    return Settings().with_values(own | shared | resolved)


def _read_one(key: str, settings: Settings, chooses_length: bool) -> tuple[Scorer | None, list[ConfigIssue]]:
    """With `chooses_length`, a model that takes fewer tokens than the settings say lowers them."""
    choice = backend_choice.choose_backend(settings)
    written = _written_config(settings) if key == REWARD_MODEL else None
    if written is not None and not is_classifier(written):
        rule = f"The model is a {(written.get('architectures') or ['base model'])[0]}, which has no score head."
        fix = "name a model for sequence classification, such as the export of a run with algorithm=rm"
        return None, [ConfigIssue("policy.model_name", settings.policy.model_name, rule, fix)]
    model, issues = choice.read_model(str(settings.policy.precision))
    if model:
        settings = choice.settings
    elif written and settings.policy.dtensor_cfg.enabled is None and choice.why_not_megatron:
        model, issues = _read_whole(settings)
    if not model:
        return None, issues
    if chooses_length:
        settings = settings.with_values({MAX_LENGTH: min(settings.at(MAX_LENGTH), model.max_length)})
    issues += [*check_tokenizer(settings), *rules.check_settings(settings)]
    settings = _with_sequence_parallel(settings, model)
    issues += model_rules.check_model(settings, model)
    return Scorer(key, settings, model), issues


def _written_config(settings: Settings) -> dict[str, Any] | None:
    """Returns None if it cannot be read, which the choice of a backend reports."""
    try:
        file = hub.find_file(str(settings.policy.model_name), "config.json")
        return read_json(file) if file else None
    except UserError:
        return None


def _read_whole(settings: Settings) -> tuple[Classifier | None, list[ConfigIssue]]:
    from nemo_rl_lite.models.hf_modules.classifier import describe_classifier  # these import torch and transformers
    from nemo_rl_lite.models.hf_modules.skeleton import ModelSource

    name = str(settings.policy.model_name)
    config = hub.find_file(name, "config.json")
    assert config
    try:
        return describe_classifier(ModelSource(name, config.parent, settings.policy.trust_remote_code, True)), []
    except UserError as error:
        return None, [ConfigIssue("policy.model_name", name, str(error), "name another")]


def _with_sequence_parallel(settings: Settings, model: Architecture) -> Settings:
    """Megatron's experts need it under TP."""
    return settings.with_values({MEGATRON_BACKEND.sp: bool(model.experts)})


def _under_own_keys(key: str, issues: Iterable[ConfigIssue]) -> Iterator[ConfigIssue]:
    """Names each setting as the user gives it. What is wrong with the shared ones is said of the policy already."""

    def renamed(text: str) -> str:
        return re.sub(r"\bpolicy\.([\w.]*\w)", rename, text)

    def rename(found: re.Match[str]) -> str:
        return f"{key}.{found[1]}" if f"{key}.{found[1]}" in leaves() else found[0]

    for issue in issues:
        if is_under(renamed(issue.key), key):
            yield ConfigIssue(renamed(issue.key), issue.value, renamed(issue.rule), renamed(issue.fix))
        elif issue.key == MAX_LENGTH:
            yield replace(issue, rule=issue.rule.replace("The model", f"The {key}").replace("the model", f"the {key}"))
