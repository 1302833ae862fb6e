"""Checks the settings against the model's architecture."""

from collections.abc import Iterator
from math import gcd

from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.errors import ConfigIssue
from nemo_rl_lite.models.architecture import Architecture
from nemo_rl_lite.models.classifier import Classifier
from nemo_rl_lite.models.traced import TracedModel
from nemo_rl_lite.planning.layout import FP8_BLOCKS
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight import memory
from nemo_rl_lite.preflight.rules import MEGATRON, issue_with_value, layout_of

ROUTER_SETTINGS = {
    f"{MEGATRON}.freeze_moe_router": "false",
    f"{MEGATRON}.moe_aux_loss_coeff": "0",
    "policy.router_replay.enabled": "false",
}


def check_model(settings: Settings, model: Architecture) -> Iterator[ConfigIssue]:
    if isinstance(model, TracedModel):
        yield from _check_on_dtensor(settings, model)
    elif isinstance(model, Classifier):
        yield from _check_whole(settings)
    else:
        yield from _check_on_megatron(settings, model)
    if max(settings.policy.generation.stop_token_ids or [0]) >= model.vocab_size:
        rule = f"The model has only {model.vocab_size:,} tokens."
        yield issue_with_value(settings, "policy.generation.stop_token_ids", rule, "null")
    length = settings.policy.max_total_sequence_length
    if length and length > model.max_length:
        rule = f"The model takes at most {model.max_length} tokens."
        if isinstance(model, TracedModel) and model.changes_with_length:
            rule = f"Beyond {model.max_length} tokens the model changes how it encodes all earlier positions."
        yield issue_with_value(settings, "policy.max_total_sequence_length", rule, model.max_length)


def _check_whole(settings: Settings) -> Iterator[ConfigIssue]:
    for name in ("tensor_model", "context", "pipeline_model", "expert_model"):
        key = f"{MEGATRON}.{name}_parallel_size"
        if settings.at(key) > 1:
            yield issue_with_value(settings, key, "No backend can split this model, so each worker holds it whole.", 1)


def _check_on_dtensor(settings: Settings, model: TracedModel) -> Iterator[ConfigIssue]:
    keys = settings.policy.backend
    layout = layout_of(settings)
    undivided = [description for description, count in model.tp_counts.items() if count % layout.tp]
    if layout.tp > 1 and model.why_no_tp:
        yield issue_with_value(settings, keys.tp, model.why_no_tp, 1)
    elif undivided:
        common = gcd(*model.tp_counts.values())
        working = next(size for size in range(layout.tp, 0, -1) if common % size == 0)
        yield issue_with_value(settings, keys.tp, f"It must divide the model's {undivided[0]}.", working)
    if model.why_plain:
        rule = f"It needs packed samples, and this model runs the plain way, because {model.why_plain}."
        if layout.cp > 1:
            yield issue_with_value(settings, keys.cp, rule, 1)
        if layout.sp:
            yield issue_with_value(settings, keys.sp, rule, "false")
    if settings.policy.lora.enabled and not model.adapted:
        yield issue_with_value(settings, "policy.lora.enabled", "The model has no linear layer to adapt.", "false")


def _check_on_megatron(settings: Settings, model: Architecture) -> Iterator[ConfigIssue]:
    megatron = settings.policy.megatron_cfg
    tp = megatron.tensor_model_parallel_size
    if rule := _tp_rule(model, tp):
        working = next(size for size in range(tp, 0, -1) if not _tp_rule(model, size))
        yield issue_with_value(settings, f"{MEGATRON}.tensor_model_parallel_size", rule, working)
    elif megatron.fp8_cfg.enabled:
        yield from _check_fp8_shapes(model, tp, megatron.fp8_cfg.fp8_recipe)
    yield from _check_recurrent_layers(settings, model)
    yield from _check_stages_and_experts(settings, model)


def check_sizes(plan: Plan) -> Iterator[ConfigIssue]:
    """Checks the settings against the sizes that the plan has resolved."""
    settings = plan.settings
    policy = settings.policy
    # With the total length left to its default, a longer completion would be cut short unasked.
    new_tokens = policy.generation.max_new_tokens or 0
    if new_tokens > plan.max_length and not policy.max_total_sequence_length:
        key = "policy.generation.max_new_tokens"
        rule = f"It is more than the {plan.max_length} tokens allowed in all."
        fix = f"policy.max_total_sequence_length={new_tokens}, or {key}={plan.max_length}"
        yield ConfigIssue(key, new_tokens, rule, fix)
    yield from check_microbatch(plan)
    cache = policy.generation.kv_cache_tokens
    least = memory.least_cache_tokens(plan)
    if cache and cache < least:
        yield issue_with_value(settings, "policy.generation.kv_cache_tokens", f"The longest row needs {least}.", least)
    yield from memory.check_fit(plan)


def check_microbatch(plan: Plan) -> Iterator[ConfigIssue]:
    budget = plan.settings.policy.sequence_packing.train_mb_tokens
    multiple = plan.padding.microbatch_multiple
    if budget and budget < multiple:
        rule = f"In this layout a microbatch is a multiple of {multiple}."
        yield issue_with_value(plan.settings, "policy.sequence_packing.train_mb_tokens", rule, multiple)


def _check_fp8_shapes(model: Architecture, tp: int, recipe: str) -> Iterator[ConfigIssue]:
    sides = [model.hidden_size, model.qkv_size // tp, model.heads * model.head_size // tp, model.mlp_size // tp]
    if model.experts:
        sides += [model.experts.size, model.experts.shared_size // tp]
    if model.recurrent:
        sides += [model.recurrent.projection_size // tp, model.recurrent.values // tp]
    block = FP8_BLOCKS[recipe]
    if unaligned := [side for side in sides if side % block]:
        key = f"{MEGATRON}.fp8_cfg"
        rule = f"It needs multiples of {block}, and at TP {tp} a weight has a side of {unaligned[0]}."
        yield ConfigIssue(f"{key}.fp8_recipe", recipe, rule, f"a lower TP, or {key}.enabled=false")


def _check_recurrent_layers(settings: Settings, model: Architecture) -> Iterator[ConfigIssue]:
    if not model.recurrent:
        if settings.policy.generation.recurrent_states:
            key = "policy.generation.recurrent_states"
            yield issue_with_value(settings, key, "The model has no recurrent layers.", "null")
        return
    layout = layout_of(settings)
    heads = model.recurrent.heads // layout.tp
    if not _tp_rule(model, layout.tp) and heads % layout.cp:
        rule = f"It must divide the {heads} heads of a recurrent layer that a rank has at TP {layout.tp}."
        working = next(size for size in range(layout.cp, 0, -1) if heads % size == 0)
        yield issue_with_value(settings, f"{MEGATRON}.context_parallel_size", rule, working)


def _check_stages_and_experts(settings: Settings, model: Architecture) -> Iterator[ConfigIssue]:
    def issue(name: str, rule: str, working: object) -> ConfigIssue:
        return issue_with_value(settings, f"{MEGATRON}.{name}", rule, working)

    layout = layout_of(settings)
    experts = model.experts.count if model.experts else 0
    if layout.pp > model.layers:
        yield issue("pipeline_model_parallel_size", f"The model has {model.layers} layers.", model.layers)
    if not experts and layout.ep > 1:
        yield issue("expert_model_parallel_size", "The model has no experts.", 1)
    if experts % layout.ep:
        working = next(size for size in range(layout.ep, 0, -1) if experts % size == 0)
        yield issue("expert_model_parallel_size", f"It must divide the model's {experts} experts.", working)
    if experts and layout.tp > 1 and not layout.sp:
        yield issue("sequence_parallel", "A model with experts needs it under TP.", "true")
    if experts and settings.policy.megatron_cfg.fp8_cfg.enabled and not settings.policy.kernels.grouped_gemm:
        yield issue("fp8_cfg.enabled", "Experts in FP8 need policy.kernels.grouped_gemm.", "false")
    for key, off in ROUTER_SETTINGS.items():
        if settings.at(key) not in (False, "if_any") and not experts:
            yield issue_with_value(settings, key, "The model has no experts.", off)


def _tp_rule(model: Architecture, tp: int) -> str | None:
    counts = {"attention heads": model.heads, "MLP units": model.mlp_size, "QKV rows": model.qkv_size}
    if model.experts:
        counts["shared experts' units"] = model.experts.shared_size
    if model.recurrent:
        counts["Mamba groups" if model.recurrent.kind == "mamba" else "linear key heads"] = model.recurrent.key_heads
    for name, count in counts.items():
        if count % tp:
            return f"It must divide the model's {count} {name}."
    if model.kv_heads % tp and tp % model.kv_heads:
        return f"It must divide the model's {model.kv_heads} KV heads, or be a multiple of them."
    return None
