"""Mistakes that show against the model's shape."""

from collections.abc import Iterator

from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.errors import ConfigIssue, UserError
from nemo_rl_lite.models import hub
from nemo_rl_lite.models.architecture import Architecture
from nemo_rl_lite.models.families import read_architecture
from nemo_rl_lite.planning.layout import FP8_BLOCKS
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.preflight import memory
from nemo_rl_lite.preflight.rules import MEGATRON, layout_of

EXAMPLE = "policy.model_name=Qwen/Qwen2.5-1.5B-Instruct"
ROUTER_SETTINGS = {
    f"{MEGATRON}.freeze_moe_router": "false",
    f"{MEGATRON}.moe_aux_loss_coeff": "0",
    "policy.router_replay.enabled": "false",
}


def read_model(settings: Settings) -> tuple[Architecture | None, list[ConfigIssue]]:
    name = settings.policy.model_name
    try:
        if not name:
            raise UserError("A model is required: a hub id or a folder.")
        if (config := hub.find_file(name, "config.json")) is None:
            raise UserError(f"{name} has no config.json.")
        return read_architecture(config), []
    except UserError as error:
        return None, [ConfigIssue("policy.model_name", name, str(error), f"name another, as in {EXAMPLE}")]


def check_model(settings: Settings, model: Architecture) -> Iterator[ConfigIssue]:
    policy, megatron = settings.policy, settings.policy.megatron_cfg
    key, tp = "policy.megatron_cfg.tensor_model_parallel_size", megatron.tensor_model_parallel_size
    if rule := _tp_rule(model, tp):
        working = next(size for size in range(tp, 0, -1) if not _tp_rule(model, size))
        yield ConfigIssue(key, tp, rule, f"{key}={working}")
    elif megatron.fp8_cfg.enabled:
        key, recipe = "policy.megatron_cfg.fp8_cfg", megatron.fp8_cfg.fp8_recipe
        sides: tuple[int, ...] = (
            model.hidden_size,
            model.qkv_size // tp,
            model.heads * model.head_size // tp,
            model.mlp_size // tp,
        )
        sides += (model.experts.size, model.experts.shared_size // tp) if model.experts else ()
        if odd := [side for side in sides if side % FP8_BLOCKS[recipe]]:
            rule = f"It needs multiples of {FP8_BLOCKS[recipe]}, and at TP {tp} a weight has a side of {odd[0]}."
            yield ConfigIssue(f"{key}.fp8_recipe", recipe, rule, f"a lower TP, or {key}.enabled=false")
    yield from _check_stages_and_experts(settings, model)
    key, length = "policy.max_total_sequence_length", policy.max_total_sequence_length
    if length and length > model.max_length:
        yield ConfigIssue(
            key, length, f"The model takes at most {model.max_length} tokens.", f"{key}={model.max_length}"
        )


def check_sizes(plan: Plan) -> Iterator[ConfigIssue]:
    """Against what the Plan has resolved."""
    policy = plan.settings.policy
    # With the total length left to its default, a longer completion would be cut short unasked.
    if (wanted := policy.generation.max_new_tokens or 0) > plan.max_length and not policy.max_total_sequence_length:
        key, rule = "policy.generation.max_new_tokens", f"It is more than the {plan.max_length} tokens allowed in all."
        yield ConfigIssue(key, wanted, rule, f"policy.max_total_sequence_length={wanted}, or {key}={plan.max_length}")
    if (budget := policy.sequence_packing.train_mb_tokens) and budget < plan.padding.microbatch_multiple:
        key, multiple = "policy.sequence_packing.train_mb_tokens", plan.padding.microbatch_multiple
        yield ConfigIssue(key, budget, f"In this layout a microbatch is a multiple of {multiple}.", f"{key}={multiple}")
    if (cache := policy.generation.kv_cache_tokens) and cache < (least := memory.least_cache_tokens(plan)):
        key = "policy.generation.kv_cache_tokens"
        yield ConfigIssue(key, cache, f"The longest row needs {least}.", f"{key}={least}")
    yield from memory.check_fit(plan)


def _check_stages_and_experts(settings: Settings, model: Architecture) -> Iterator[ConfigIssue]:
    def mistake(name: str, rule: str, working: object) -> ConfigIssue:
        return ConfigIssue(key := f"{MEGATRON}.{name}", settings.at(key), rule, f"{key}={working}")

    layout, experts = layout_of(settings), model.experts.count if model.experts else 0
    if layout.pp > model.layers:
        yield mistake("pipeline_model_parallel_size", f"The model has {model.layers} layers.", model.layers)
    if not experts and layout.ep > 1:
        yield mistake("expert_model_parallel_size", "The model has no experts.", 1)
    if experts % layout.ep:
        working = next(size for size in range(layout.ep, 0, -1) if experts % size == 0)
        yield mistake("expert_model_parallel_size", f"It must divide the model's {experts} experts.", working)
    if experts and layout.tp > 1 and not layout.sp:
        yield mistake("sequence_parallel", "A model with experts needs it under TP.", "true")
    if experts and settings.policy.megatron_cfg.fp8_cfg.enabled and not settings.policy.kernels.grouped_gemm:
        yield mistake("fp8_cfg.enabled", "Experts in FP8 need policy.kernels.grouped_gemm.", "false")
    for key, off in ROUTER_SETTINGS.items():
        if settings.at(key) and not experts:
            yield ConfigIssue(key, settings.at(key), "The model has no experts.", f"{key}={off}")


def _tp_rule(model: Architecture, tp: int) -> str | None:
    counts = {"attention heads": model.heads, "MLP units": model.mlp_size, "QKV rows": model.qkv_size}
    for name, count in (counts | {"shared experts' units": model.experts.shared_size if model.experts else 0}).items():
        if count % tp:
            return f"It must divide the model's {count} {name}."
    if model.kv_heads % tp and tp % model.kv_heads:
        return f"It must divide the model's {model.kv_heads} KV heads, or be a multiple of them."
    return None
