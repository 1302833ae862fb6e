"""Refuses a setting that would have no effect, so that none is accepted and then ignored."""

from collections.abc import Iterator
from dataclasses import astuple
from itertools import product

from nemo_rl_lite.algorithms import ALGORITHMS
from nemo_rl_lite.config.aliases import MEGATRON_KEYS
from nemo_rl_lite.config.policy import DTENSOR_BACKEND, MEGATRON_BACKEND
from nemo_rl_lite.config.settings import SAMPLER_KEYS, VALIDATION_SAMPLING_KEYS, Settings, is_under, leaves
from nemo_rl_lite.errors import ConfigIssue
from nemo_rl_lite.rewards.reward import JUDGE

ROLLOUT_KEYS = ("env", "policy.generation", "policy.router_replay", "logger.num_samples_per_step")

type Unused = Iterator[tuple[str, str]]
"""Keys or sections, each with the cause for which it has no effect."""


def check_unused(settings: Settings) -> Iterator[ConfigIssue]:
    unused = [
        *_by_algorithm(settings),
        *_in_env(settings),
        *_of_samplers_apart(settings),
        *_without_validation(settings),
        *_of_the_other_backend(settings),
        *_in_training(settings),
        *_in_checkpointing(settings),
        *_in_cluster_and_logger(settings),
    ]
    counterparts = _counterparts(settings)
    for key, field in leaves().items():
        if key in MEGATRON_KEYS.values() or key == "policy.dtensor_cfg.enabled":
            continue  # these serve both backends
        cause = next((cause for prefix, cause in unused if is_under(key, prefix)), None)
        if cause and settings.at(key) != field.default:
            default = "null" if field.default is None else str(field.default).lower()
            rule = f"It has no effect with {cause}."
            fix = f"leave it out, or {key}={default}"
            if key in counterparts:
                fix += f"; the backend in use takes {counterparts[key]}={str(settings.at(key)).lower()}"
            yield ConfigIssue(key, settings.at(key), rule, fix)


def _counterparts(settings: Settings) -> dict[str, str]:
    """Returns the keys of the backend in use, by those that mean the same in the other."""
    in_use = settings.policy.backend
    other = DTENSOR_BACKEND if in_use is MEGATRON_BACKEND else MEGATRON_BACKEND
    return dict(zip(astuple(other), astuple(in_use), strict=True))


def _by_algorithm(settings: Settings) -> Unused:
    cause = f"algorithm={settings.algorithm}"
    used_sections = settings.algorithm_class.sections()
    for algorithm in ALGORITHMS.values():
        for section in algorithm.sections().keys() - used_sections.keys():
            yield section, cause
    if not settings.rollout:
        for key in ROLLOUT_KEYS:
            yield key, cause
    unused_keys = ("output_key", "text_key") if settings.row_format.holds_pairs else ("chosen_key", "rejected_key")
    for role, key in product(("train", "validation"), unused_keys):
        yield f"data.{role}.{key}", cause
    if settings.rollout or settings.has_score_head:
        for key in ("add_generation_prompt", "train_trailing_newlines", "only_unmask_final"):
            yield f"data.{key}", cause
    if settings.rollout:
        yield "data.add_eos", cause
    yield from settings.algorithm_class.unused_settings(settings).items()


def _in_env(settings: Settings) -> Unused:
    env = settings.env
    if not env.environment:
        yield "env.environment_kwargs", "no env.environment"
        if not env.tools:
            yield f"{settings.algorithm}.max_rollout_turns", "no env.tools and no env.environment"
    if JUDGE not in env.rewards:
        yield "env.judge", "no judge in env.rewards"
    if not env.reward_model.model_name:
        yield "env.reward_model", "no env.reward_model.model_name"


def _of_samplers_apart(settings: Settings) -> Unused:
    if not settings.samples_apart:
        for key in SAMPLER_KEYS:
            yield key, "colocated.enabled=true, under which the trainers sample in their own layout"
        return
    yield "policy.generation.balance_replicas", "samplers apart, which always take more as they become free"
    if settings.policy.dtensor_cfg.enabled:
        for key in ("pipeline_parallel_size", "expert_parallel_size"):
            yield f"policy.generation.{key}", "the DTensor backend, which this run takes"


def _without_validation(settings: Settings) -> Unused:
    data = settings.data
    if not settings.loop.val_period:
        yield f"{settings.algorithm}.val_start_at", "val_period=0"
    if not (data.validation.data_path and data.train.holds_out):
        yield "data.validate_on_both", "only one of data.validation.data_path and data.train.split_validation_size"
    if data.validation.data_path or data.train.holds_out:
        return
    cause = "no validation rows (data.validation.data_path or data.train.split_validation_size)"
    for key in ("val_period", "val_at_start", "max_val_samples", "val_num_generations_per_prompt"):
        yield f"{settings.algorithm}.{key}", cause
    for key in VALIDATION_SAMPLING_KEYS:
        yield key, cause
    if settings.loop.val_at_end:
        yield f"{settings.algorithm}.val_at_end", cause
    if str(settings.checkpointing.metric_name).startswith("val/"):
        yield "checkpointing.metric_name", cause


def _of_the_other_backend(settings: Settings) -> Unused:
    if not settings.policy.dtensor_cfg.enabled:
        yield "policy.dtensor_cfg", "the Megatron backend, which this run takes unless policy.dtensor_cfg.enabled=true"
        return
    for key in ("policy.megatron_cfg", "policy.router_replay", "policy.generation.recurrent_states"):
        yield key, "the DTensor backend, which this run takes"
    yield "policy.optimizer.optimizer_cpu_offload", "the DTensor backend, which has policy.dtensor_cfg.cpu_offload"


def _in_training(settings: Settings) -> Unused:
    policy = settings.policy
    if not settings.loop.max_num_steps:
        yield f"{settings.algorithm}.stop_at_first_limit", "no max_num_steps"
    if not policy.scheduler.lr_warmup_iters:
        yield "policy.scheduler.lr_warmup_init", "lr_warmup_iters=0"
    if not policy.optimizer.weight_decay:
        yield "policy.optimizer.decay_norms_and_biases", "weight_decay=0"
    if not policy.megatron_cfg.fp8_cfg.enabled:
        yield "policy.megatron_cfg.fp8_cfg", "fp8_cfg.enabled=false"
    if not policy.lora.enabled:
        yield "policy.lora", "lora.enabled=false (peft.enabled=false)"
    if policy.scheduler.lr_decay_style == "constant":
        yield "policy.scheduler.lr_decay_iters", "lr_decay_style=constant"
        if policy.optimizer.min_lr != policy.optimizer.lr:
            yield "policy.optimizer.min_lr", "lr_decay_style=constant"


def _in_checkpointing(settings: Settings) -> Unused:
    if not settings.checkpointing.enabled:
        for key in ("save_period", "keep_top_k", "metric_name"):
            yield f"checkpointing.{key}", "checkpointing.enabled=false"
    if not settings.checkpointing.metric_name:
        yield "checkpointing.higher_is_better", "no checkpointing.metric_name"


def _in_cluster_and_logger(settings: Settings) -> Unused:
    if settings.cluster.launcher != "slurm":
        yield "cluster.slurm", "cluster=local"
    if not settings.cluster.slurm.container_image:
        yield "cluster.slurm.container_mounts", "no container_image"
    if not settings.logger.wandb_enabled:
        yield "logger.wandb", "logger.wandb_enabled=false"
    if not settings.logger.mlflow_enabled:
        yield "logger.mlflow", "logger.mlflow_enabled=false"
