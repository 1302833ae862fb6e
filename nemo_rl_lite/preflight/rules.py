"""Mistakes that show in the settings alone."""

from collections.abc import Iterator

from nemo_rl_lite.config.settings import Settings, is_under, leaves
from nemo_rl_lite.data.checks import peek_columns
from nemo_rl_lite.errors import ConfigIssue, UserError
from nemo_rl_lite.planning.layout import Layout, round_up
from nemo_rl_lite.rewards import functions, tools

MEGATRON = "policy.megatron_cfg"


def layout_of(settings: Settings, world_size: int = 0) -> Layout:
    megatron = settings.policy.megatron_cfg
    tp, cp = megatron.tensor_model_parallel_size, megatron.context_parallel_size
    pp, ep = megatron.pipeline_model_parallel_size, megatron.expert_model_parallel_size
    return Layout(tp, cp, max(1, world_size // (tp * cp * pp)), megatron.sequence_parallel and tp > 1, pp, ep)


def check_settings(settings: Settings) -> Iterator[ConfigIssue]:
    yield from _check_effect(settings)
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
    if settings.algorithm == "sft":
        return
    grpo, env, loss = settings.grpo, settings.env, settings.loss_fn
    samples = grpo.num_prompts_per_step * grpo.num_generations_per_prompt
    if (batch := policy.train_global_batch_size) and samples % batch:
        rule = f"It must divide a step's {samples} samples ({grpo.num_prompts_per_step} prompts x their generations)."
        yield mistake("policy.train_global_batch_size", rule, samples)
    if grpo.num_generations_per_prompt == 1:
        yield mistake("grpo.num_generations_per_prompt", "A group of one has no advantage, so nothing is learnt.", 8)
    if env.reward_weights is not None and len(env.reward_weights) != len(env.rewards):
        yield mistake("env.reward_weights", f"There are {len(env.rewards)} rewards.", [1] * len(env.rewards))
    if env.tools and grpo.max_rollout_turns == 1:
        yield mistake("grpo.max_rollout_turns", "With one turn the model would never see a tool's result.", 3)
    if loss.normalize_by_max_length and not loss.token_level_loss:
        yield mistake("loss_fn.token_level_loss", "loss_fn.normalize_by_max_length needs it.", "true")


def check_functions(settings: Settings) -> Iterator[ConfigIssue]:
    """Imports each reward, and holds its arguments against the data's columns."""
    if settings.algorithm == "sft":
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


def _check_effect(settings: Settings) -> Iterator[ConfigIssue]:
    """No setting is accepted and then ignored."""
    idle = _idle(settings)
    for key, field in leaves().items():
        reason = next((reason for prefix, reason in idle.items() if is_under(key, prefix)), None)
        if reason and settings.at(key) != field.default:
            default = "null" if field.default is None else str(field.default).lower()
            yield ConfigIssue(key, settings.at(key), reason, f"leave it out, or {key}={default}")


def _idle(settings: Settings) -> dict[str, str]:
    """Keys and sections that would have no effect in this run, with the reason."""
    name, megatron, data, grpo = settings.algorithm, settings.policy.megatron_cfg, settings.data, settings.grpo
    optimizer, constant = megatron.optimizer, megatron.scheduler.lr_decay_style == "constant"
    rollouts = ["grpo", "loss_fn", "env", "policy.generation", "policy.router_replay", "logger.num_samples_per_step"]
    validation = [f"{name}.{key}" for key in ("val_period", "val_at_start", "max_val_samples")]
    validation += [f"{name}.val_at_end"] * bool(settings.loop.val_at_end)
    saving, saved = settings.checkpointing, ("save_period", "keep_top_k", "metric_name")
    validation += ["checkpointing.metric_name"] * str(saving.metric_name).startswith("val/")
    conditions = [
        (True, rollouts if name == "sft" else ["sft"], f"algorithm={name}"),
        (
            not (data.validation.data_path or data.train.split_validation_size),
            validation,
            "no validation rows (data.validation.data_path or data.train.split_validation_size)",
        ),
        (not megatron.fp8_cfg.enabled, [f"{MEGATRON}.fp8_cfg"], "fp8_cfg.enabled=false"),
        (not megatron.peft.enabled, [f"{MEGATRON}.peft"], "peft.enabled=false"),
        (constant and optimizer.min_lr != optimizer.lr, [f"{MEGATRON}.optimizer.min_lr"], "lr_decay_style=constant"),
        (constant, [f"{MEGATRON}.scheduler.lr_decay_iters"], "lr_decay_style=constant"),
        (not grpo.reward_shaping.enabled, ["grpo.reward_shaping"], "reward_shaping.enabled=false"),
        (not grpo.use_dynamic_sampling, ["grpo.dynamic_sampling_max_gen_batches"], "use_dynamic_sampling=false"),
        (not saving.enabled, [f"checkpointing.{key}" for key in saved], "checkpointing.enabled=false"),
        (not saving.metric_name, ["checkpointing.higher_is_better"], "no checkpointing.metric_name"),
        (name != "sft" and not settings.env.tools, ["grpo.max_rollout_turns"], "no env.tools"),
        (settings.cluster.launcher != "slurm", ["cluster.slurm"], "cluster=local"),
        (not settings.logger.wandb_enabled, ["logger.wandb"], "logger.wandb_enabled=false"),
        (not settings.logger.mlflow_enabled, ["logger.mlflow"], "logger.mlflow_enabled=false"),
        (not settings.cluster.slurm.container_image, ["cluster.slurm.container_mounts"], "no container_image"),
        (
            not settings.loss_fn.reference_policy_kl_penalty,
            ["loss_fn.use_on_policy_kl_approximation"],
            "reference_policy_kl_penalty=0",
        ),
        (settings.loss_fn.use_cispo, ["loss_fn.ratio_clip_min"], "use_cispo=true"),
        (
            not settings.corrects_for_sampler,
            ["loss_fn.truncated_importance_sampling_ratio"],
            "use_importance_sampling_correction=false",
        ),
    ]
    return {key: f"It has no effect with {cause}." for holds, keys, cause in conditions if holds for key in keys}
