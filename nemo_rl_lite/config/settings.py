"""Every setting, with its type, default and meaning. docs/settings.md is generated from this package."""

from collections.abc import Mapping
from functools import reduce
from typing import Annotated, Any, Literal

from pydantic import Field

from nemo_rl_lite.config.cluster import ClusterConfig
from nemo_rl_lite.config.data import DataConfig
from nemo_rl_lite.config.policy import MegatronConfig, PolicyConfig
from nemo_rl_lite.config.section import QUOTED, Count, CountOrZero, Home, Positive, PositiveOrZero, Section


class LoopConfig(Section):
    max_num_steps: Count | None = None
    """Steps to train, for as many epochs as that takes. Wins over `max_num_epochs`."""
    max_num_epochs: Count = 1
    """Passes over the training rows."""
    val_period: CountOrZero = 0
    """Validate every so many steps; 0 for never."""
    val_at_start: bool = False
    """Validate before the first step."""
    val_at_end: bool | None = None
    """Validate after the last step. Unset: yes, if there are validation rows."""
    max_val_samples: Count | None = None
    """Validate on the first so many rows, of which each source of a mix gives its share. Unset: on all."""


class RewardShapingConfig(Section):
    enabled: bool = False
    """Lower the reward of completions that come near `max_new_tokens`, as DAPO does."""
    overlong_buffer_length: Count | None = None
    """The penalty rises from 0 over this many last tokens. Unset: a fifth of the longest completion."""
    overlong_buffer_penalty: Positive = 1.0
    """The penalty at the limit."""


class GrpoConfig(LoopConfig):
    num_prompts_per_step: Count = 32
    """Prompts in a step."""
    num_generations_per_prompt: Count = 8
    """Samples in each prompt's group."""
    normalize_rewards: bool = True
    """Divide advantages by the standard deviation of the group's rewards."""
    use_leave_one_out_baseline: bool = False
    """Compare a sample with the mean of the rest of its group, not of the whole group."""
    use_dynamic_sampling: bool = False
    """Replace groups whose rewards are all equal."""
    dynamic_sampling_max_gen_batches: Count = 10
    """End the run if this many batches of prompts do not fill one step."""
    reward_shaping: RewardShapingConfig = RewardShapingConfig()
    num_iterations: Count = 1
    """Passes over a step's samples, each in updates of `policy.train_global_batch_size`."""
    max_rollout_turns: Count = 1
    """Turns of the model in one rollout. Each but the last may call `env.tools`."""


class LossFnConfig(Section):
    reference_policy_kl_penalty: PositiveOrZero = 0.0
    """Weight of the KL term against the starting model. With 0 no reference model is kept."""
    use_on_policy_kl_approximation: bool = False
    """Give the KL term the gradient of the reverse KL, not that of the plain k3 estimate."""
    ratio_clip_min: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The ratio is clipped below at 1 minus this. It is exactly 1 in a step's first update."""
    ratio_clip_max: PositiveOrZero = 0.2
    """The ratio is clipped above at 1 plus this."""
    token_level_loss: bool = True
    """Average over all tokens. If false, average within each sample and then over samples."""
    normalize_by_max_length: bool = False
    """Divide the sum over tokens by samples times the longest completion allowed, as Dr. GRPO does."""
    use_cispo: bool = False
    """Cap the ratio at 1 plus `ratio_clip_max` and keep every token's gradient, as CISPO does."""
    sequence_level_importance_ratios: bool = False
    """One ratio for each sample, as in GSPO."""
    use_importance_sampling_correction: bool | None = None
    """Weight each token by its probability in the trainer over that in the sampler. Unset: only with FP8."""
    truncated_importance_sampling_ratio: Annotated[float, Field(ge=1)] = 2.0
    """The cap on that weight."""


class EnvConfig(Section):
    rewards: Annotated[list[Home], Field(min_length=1)] = ["math"]
    """Each is `math`, `exact_match`, `format`, `length`, `package.module:function` or `file.py:function`."""
    reward_weights: list[float] | None = None
    """One weight for each reward. Unset: 1 each."""
    tools: list[Home] = []
    """Python functions that the model may call, named like rewards."""
    timeout_seconds: Positive = 30.0
    """The longest that one call of a reward or a tool may take."""
    num_workers: Count | None = None
    """Processes that run rewards and tools. Unset: half the cores, and at most 16."""
    score_in_dry_run: bool = True
    """A dry run calls your own rewards once, on a made-up completion."""


class CheckpointingConfig(Section):
    enabled: bool = True
    """Save checkpoints: periodically, at the end, and when asked to stop."""
    save_period: Count = 100
    """Save every so many steps."""
    keep_top_k: Count = 2
    """Checkpoints to keep: the best by `metric_name` and the newest, or else this many of the newest."""
    metric_name: Annotated[str, Field(pattern="^(train|val)/")] | None = None
    """The metric that ranks checkpoints, such as `val/reward`. A checkpoint whose step lacks it ranks last."""
    higher_is_better: bool | None = None
    """Unset: yes, unless the metric is a loss."""
    checkpoint_must_save_by: Annotated[str, Field(pattern=r"^(\d+:){0,3}\d+$"), QUOTED] | None = None
    """A budget from the job's start, as `DD:HH:MM:SS` or its last parts: save and exit before it runs out."""

    @property
    def ranks_highest_first(self) -> bool:
        return "loss" not in str(self.metric_name) if self.higher_is_better is None else self.higher_is_better

    @property
    def budget_seconds(self) -> int | None:
        if self.checkpoint_must_save_by is None:
            return None
        parts = reversed(self.checkpoint_must_save_by.split(":"))
        return max(1, sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False)))


class WandbConfig(Section):
    project: str = "nemo_rl_lite"
    """The project that holds the run."""
    name: str | None = None
    """Unset: the name of `output_dir`."""


class MlflowConfig(Section):
    experiment_name: str = "nemo_rl_lite"
    """The experiment that holds the run."""
    run_name: str | None = None
    """Unset: the name of `output_dir`."""
    tracking_uri: str | None = None
    """Unset: `MLFLOW_TRACKING_URI`, or else MLflow's own default."""


class LoggerConfig(Section):
    num_samples_per_step: CountOrZero = 8
    """GRPO: completions of each step, and of each validation, that go to `samples.jsonl`."""
    profile_steps: list[Count] = []
    """Write a PyTorch profiler trace of the first worker for each of these steps, to `profiles/`."""
    tensorboard_enabled: bool = False
    """Log to TensorBoard, in `tensorboard/`."""
    wandb_enabled: bool = False
    """Log to Weights & Biases."""
    mlflow_enabled: bool = False
    """Log to MLflow."""
    wandb: WandbConfig = WandbConfig()
    mlflow: MlflowConfig = MlflowConfig()


class Settings(Section):
    algorithm: Literal["sft", "grpo"] = "grpo"
    """Chosen through the `algorithm` config group."""
    output_dir: Annotated[Home, Field(min_length=1)] = "outputs/run"
    """Where the run's files go. A recipe's default is `outputs/` and its name."""
    dry_run: bool = False
    """Check everything, prepare the data and print the plan; load no weights and start nothing."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the order of the data, the validation split and every sample."""
    policy: PolicyConfig = PolicyConfig()
    sft: LoopConfig = LoopConfig()
    grpo: GrpoConfig = GrpoConfig()
    loss_fn: LossFnConfig = LossFnConfig()
    env: EnvConfig = EnvConfig()
    data: DataConfig = DataConfig()
    cluster: ClusterConfig = ClusterConfig()
    checkpointing: CheckpointingConfig = CheckpointingConfig()
    logger: LoggerConfig = LoggerConfig()

    @property
    def loop(self) -> LoopConfig:
        return self.sft if self.algorithm == "sft" else self.grpo

    @property
    def corrects_for_sampler(self) -> bool:
        given = self.loss_fn.use_importance_sampling_correction
        return self.policy.megatron_cfg.fp8_cfg.enabled if given is None else given

    def at(self, key: str) -> Any:
        """The value under a dotted key."""
        return reduce(getattr, key.split("."), self)


def leaves(section: type[Section] = Settings, prefix: str = "") -> dict[str, Any]:
    """Each setting's dotted key, with its pydantic field."""
    found: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            found |= leaves(type(field.default), f"{prefix}{name}.")
        else:
            found[prefix + name] = field
    return found


# These change no result. The model, tokenizer and data are told apart by their content and not by their names.
MAY_CHANGE_ON_RESUME = (
    *("output_dir", "dry_run", "cluster", "checkpointing", "logger"),
    *("env.timeout_seconds", "env.num_workers", "env.score_in_dry_run"),
    *(f"{algorithm}.{key}" for algorithm in ("sft", "grpo") for key in LoopConfig.model_fields),
    "grpo.dynamic_sampling_max_gen_batches",
    *(f"data.{key}" for key in DataConfig.model_fields if key != "shuffle"),
    *(f"policy.{key}" for key in ("model_name", "tokenizer", "make_sequence_length_divisible_by", "sequence_packing")),
    "policy.generation.kv_cache_tokens",
    "policy.kernels",
    *(f"policy.megatron_cfg.{key}" for key in MegatronConfig.model_fields if "parallel" in key),
    "policy.megatron_cfg.activation_checkpointing",
)


def nested(dotted: Mapping[str, Any]) -> dict[str, Any]:
    """Values under dotted keys, arranged like `Settings`."""
    result: dict[str, Any] = {}
    for key, value in dotted.items():
        *sections, name = key.split(".")
        place = result
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
    return result


def is_under(key: str, prefix: str) -> bool:
    return key == prefix or key.startswith(f"{prefix}.")
