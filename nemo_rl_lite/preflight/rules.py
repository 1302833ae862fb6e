"""Checks that need only the settings."""

from collections.abc import Iterator

from nemo_rl_lite.config.policy import MEGATRON_BACKEND
from nemo_rl_lite.config.settings import VALIDATION_SAMPLING_KEYS, Settings
from nemo_rl_lite.errors import ConfigIssue
from nemo_rl_lite.planning.layout import Layout, Padding, round_up
from nemo_rl_lite.preflight.unused_settings import check_unused

MEGATRON = "policy.megatron_cfg"
DEFAULT_MAX_LENGTH = 2048


def layout_of(settings: Settings, world_size: int = 0) -> Layout:
    """Reads the sizes of the backend in use, and never the other's. The padding follows from the result alone."""
    backend = settings.policy.backend
    tp = settings.at(backend.tp)
    cp = settings.at(backend.cp)
    sp = settings.at(backend.sp) and tp > 1
    pp = 1
    ep = 1
    if backend is MEGATRON_BACKEND:
        pp = settings.policy.megatron_cfg.pipeline_model_parallel_size
        ep = settings.policy.megatron_cfg.expert_model_parallel_size
    return Layout(tp, cp, max(1, world_size // (tp * cp * pp)), sp, pp, ep)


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
    optimizer = settings.policy.optimizer
    if optimizer.min_lr > optimizer.lr:
        yield issue_with_value(settings, "policy.optimizer.min_lr", f"It is above the peak rate, {optimizer.lr}.", 0)
    if (settings.policy.scheduler.lr_warmup_init or 0) > optimizer.lr:
        rule = f"It is above the peak rate, {optimizer.lr}."
        yield issue_with_value(settings, "policy.scheduler.lr_warmup_init", rule, 0)
    ddp = megatron.distributed_data_parallel_config
    if ddp.overlap_param_gather and not ddp.overlap_grad_reduce:
        key = f"{MEGATRON}.distributed_data_parallel_config.overlap_grad_reduce"
        yield issue_with_value(settings, key, "overlap_param_gather needs it.", "true")


def _check_rollouts(settings: Settings) -> Iterator[ConfigIssue]:
    rollout = settings.rollout
    if not rollout:
        return
    for key in VALIDATION_SAMPLING_KEYS:
        if rollout.lag and settings.at(key) is not None:
            rule = "In asynchronous RL the samplers validate while they sample for training, with the same settings."
            yield issue_with_value(settings, key, rule, "null")
    samples = rollout.samples_per_step
    batch_size = settings.policy.train_global_batch_size
    if batch_size and samples % batch_size:
        prompts = rollout.num_prompts_per_step
        rule = f"It must divide a step's {samples} samples ({prompts} prompts x their generations)."
        yield issue_with_value(settings, "policy.train_global_batch_size", rule, samples)
