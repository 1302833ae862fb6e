"""Mistakes that show in the settings alone."""

from collections.abc import Iterator

from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.data.checks import peek_columns
from nemo_rl_lite.errors import ConfigIssue, UserError
from nemo_rl_lite.planning.layout import Layout, round_up
from nemo_rl_lite.preflight.unused_settings import check_unused
from nemo_rl_lite.rewards import functions, tools

MEGATRON = "policy.megatron_cfg"


def layout_of(settings: Settings, world_size: int = 0) -> Layout:
    megatron = settings.policy.megatron_cfg
    tp, cp = megatron.tensor_model_parallel_size, megatron.context_parallel_size
    pp, ep = megatron.pipeline_model_parallel_size, megatron.expert_model_parallel_size
    return Layout(tp, cp, max(1, world_size // (tp * cp * pp)), megatron.sequence_parallel and tp > 1, pp, ep)


def check_settings(settings: Settings) -> Iterator[ConfigIssue]:
    yield from check_unused(settings)
    policy, megatron, layout = settings.policy, settings.policy.megatron_cfg, layout_of(settings)

    def mistake(key: str, rule: str, working: object) -> ConfigIssue:
        return ConfigIssue(key, settings.at(key), rule, f"{key}={working}")

    if (divisor := policy.make_sequence_length_divisible_by) and divisor % layout.least_divisor:
        rule = f"It must be a multiple of {layout.least_divisor} = {layout.divisor_derivation}."
        working = f"{round_up(divisor, layout.least_divisor)}, or leave it unset"
        yield mistake("policy.make_sequence_length_divisible_by", rule, working)
    if megatron.optimizer.min_lr > megatron.optimizer.lr:
        yield mistake(f"{MEGATRON}.optimizer.min_lr", f"It is above the peak rate, {megatron.optimizer.lr}.", 0)
    overlap = megatron.distributed_data_parallel_config
    if overlap.overlap_param_gather and not overlap.overlap_grad_reduce:
        key = f"{MEGATRON}.distributed_data_parallel_config.overlap_grad_reduce"
        yield mistake(key, "overlap_param_gather needs it.", "true")
    rollout = settings.rollout
    if rollout:
        env = settings.env
        samples = rollout.samples_per_step
        if policy.train_global_batch_size and samples % policy.train_global_batch_size:
            prompts = rollout.num_prompts_per_step
            rule = f"It must divide a step's {samples} samples ({prompts} prompts x their generations)."
            yield mistake("policy.train_global_batch_size", rule, samples)
        if env.reward_weights is not None and len(env.reward_weights) != len(env.rewards):
            yield mistake("env.reward_weights", f"There are {len(env.rewards)} rewards.", [1] * len(env.rewards))
        if env.tools and rollout.max_rollout_turns == 1:
            rule = "With one turn the model would never see a tool's result."
            yield mistake(f"{settings.algorithm}.max_rollout_turns", rule, 3)
    yield from settings.algorithm_class.check_settings(settings)


def check_functions(settings: Settings) -> Iterator[ConfigIssue]:
    """Imports each reward, and holds its arguments against the data's columns."""
    if not settings.rollout:
        return
    columns = peek_columns(settings)
    for name in settings.env.rewards:
        try:
            reward = functions.load(name)
            if columns is not None:
                functions.check_columns(name, reward, columns)
        except UserError as error:
            fix = f"mend it, or name another: {', '.join(functions.BUILT_IN)}, module:function or file.py:function."
            yield ConfigIssue("env.rewards", name, str(error), fix)
    for name in settings.env.tools:
        try:
            tools.schema_of(name)
        except UserError as error:
            yield ConfigIssue(
                "env.tools", name, str(error), "mend it; examples/calculator/tool.py shows one that works."
            )
    if len(set(map(functions.short_name, settings.env.tools))) < len(settings.env.tools):
        yield ConfigIssue("env.tools", settings.env.tools, "Two have the same name.", "rename one.")
