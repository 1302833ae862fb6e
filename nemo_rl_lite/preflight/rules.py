"""Checks that need only the settings."""

from collections.abc import Iterator

from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.errors import ConfigIssue
from nemo_rl_lite.planning.layout import Layout, Padding, round_up
from nemo_rl_lite.preflight.unused_settings import check_unused

MEGATRON = "policy.megatron_cfg"


def layout_of(settings: Settings, world_size: int = 0) -> Layout:
    megatron = settings.policy.megatron_cfg
    tp = megatron.tensor_model_parallel_size
    cp = megatron.context_parallel_size
    pp = megatron.pipeline_model_parallel_size
    dp = max(1, world_size // (tp * cp * pp))
    sp = megatron.sequence_parallel and tp > 1
    return Layout(tp, cp, dp, sp, pp, megatron.expert_model_parallel_size)


def padding_of(settings: Settings, layout: Layout) -> Padding:
    fp8 = settings.policy.megatron_cfg.fp8_cfg
    recipe = fp8.fp8_recipe if fp8.enabled else None
    return Padding.resolve(layout, settings.policy.make_sequence_length_divisible_by, recipe)


def issue_with_value(settings: Settings, key: str, rule: str, working: object) -> ConfigIssue:
    """Returns an issue whose fix is to set the key to `working`."""
    return ConfigIssue(key, settings.at(key), rule, f"{key}={working}")


def check_settings(settings: Settings) -> Iterator[ConfigIssue]:
    yield from check_unused(settings)
    yield from _check_training(settings)
    yield from _check_rollouts(settings)
    yield from settings.algorithm_class.check_settings(settings)


def _check_training(settings: Settings) -> Iterator[ConfigIssue]:
    megatron = settings.policy.megatron_cfg
    layout = layout_of(settings)
    divisor = settings.policy.make_sequence_length_divisible_by
    if divisor and divisor % layout.least_divisor:
        rule = f"It must be a multiple of {layout.least_divisor} = {layout.divisor_derivation}."
        working = f"{round_up(divisor, layout.least_divisor)}, or leave it unset"
        yield issue_with_value(settings, "policy.make_sequence_length_divisible_by", rule, working)
    if megatron.optimizer.min_lr > megatron.optimizer.lr:
        rule = f"It is above the peak rate, {megatron.optimizer.lr}."
        yield issue_with_value(settings, f"{MEGATRON}.optimizer.min_lr", rule, 0)
    ddp = megatron.distributed_data_parallel_config
    if ddp.overlap_param_gather and not ddp.overlap_grad_reduce:
        key = f"{MEGATRON}.distributed_data_parallel_config.overlap_grad_reduce"
        yield issue_with_value(settings, key, "overlap_param_gather needs it.", "true")


def _check_rollouts(settings: Settings) -> Iterator[ConfigIssue]:
    rollout = settings.rollout
    if not rollout:
        return
    samples = rollout.samples_per_step
    batch_size = settings.policy.train_global_batch_size
    if batch_size and samples % batch_size:
        prompts = rollout.num_prompts_per_step
        rule = f"It must divide a step's {samples} samples ({prompts} prompts x their generations)."
        yield issue_with_value(settings, "policy.train_global_batch_size", rule, samples)
