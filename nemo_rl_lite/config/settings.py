"""The tree of all settings. docs/settings.md is generated from it."""

from collections.abc import Mapping
from functools import reduce
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, create_model, model_validator

from nemo_rl_lite.algorithms import ALGORITHMS
from nemo_rl_lite.algorithms.base import Algorithm, LoopConfig, RolloutConfig, RowFormat
from nemo_rl_lite.config.checkpointing import CheckpointingConfig
from nemo_rl_lite.config.cluster import ClusterConfig
from nemo_rl_lite.config.data import DataConfig
from nemo_rl_lite.config.env import EnvConfig
from nemo_rl_lite.config.logger import LoggerConfig
from nemo_rl_lite.config.policy import MegatronConfig, PolicyConfig
from nemo_rl_lite.config.scorer import LAYOUT_KEYS, REWARD_MODEL, TEACHER, ScorerConfig
from nemo_rl_lite.config.section import Home, Section


class SharedSettings(Section):
    """The settings that belong to no one algorithm. `Settings` adds the sections that the algorithms declare."""

    algorithm: str = "grpo"
    """Chosen through the `algorithm` config group."""
    output_dir: Annotated[Home, Field(min_length=1)] = "outputs/run"
    """Where the run's files go. A recipe's default is `outputs/` and its name."""
    dry_run: bool = False
    """Check everything, prepare the data and print the plan; load no weights and start nothing."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the order of the data, the validation split and every sample."""
    policy: PolicyConfig = PolicyConfig()
    env: EnvConfig = EnvConfig()
    data: DataConfig = DataConfig()
    cluster: ClusterConfig = ClusterConfig()
    checkpointing: CheckpointingConfig = CheckpointingConfig()
    logger: LoggerConfig = LoggerConfig()

    @model_validator(mode="before")
    @classmethod
    def _no_default_reward(cls, given: Any) -> Any:
        """An algorithm that learns from no reward gets none unasked."""
        algorithm = ALGORITHMS.get(str(given.get("algorithm"))) if isinstance(given, dict) else None
        env = given.get("env", {}) if algorithm and not algorithm.learns_from_rewards else None
        if isinstance(env, dict) and env.get("rewards") is None:
            return given | {"env": env | {"rewards": []}}
        return given

    @property
    def algorithm_class(self) -> type[Algorithm[Any]]:
        return ALGORITHMS[self.algorithm]

    @property
    def row_format(self) -> RowFormat:
        return self.algorithm_class.row_format

    @property
    def loop(self) -> LoopConfig:
        """The section of the algorithm in use."""
        return self.at(self.algorithm)

    @property
    def rollout(self) -> RolloutConfig | None:
        """The same section if the algorithm samples, and otherwise None."""
        return self.loop if isinstance(self.loop, RolloutConfig) else None

    @property
    def samples_apart(self) -> bool:
        """Whether samplers have workers of their own."""
        return bool(self.rollout) and not self.policy.generation.colocated.enabled

    @property
    def has_score_head(self) -> bool:
        return self.row_format == RowFormat.SCORED_PAIRS

    @property
    def scorers(self) -> dict[str, ScorerConfig]:
        """The models that run beside the policy, by the keys of their sections."""
        keys = [key for key, section in self.algorithm_class.sections().items() if issubclass(section, ScorerConfig)]
        if self.rollout and self.env.reward_model.model_name:
            keys.append(REWARD_MODEL)
        return {key: self.at(key) for key in keys}

    def at(self, key: str) -> Any:
        """Returns the value under a dotted key."""
        return reduce(getattr, key.split("."), self)

    def with_values(self, changes: Mapping[str, Any]) -> Self:
        """Returns a copy with other values under these dotted keys. They are not validated."""
        settings = self
        for key, value in changes.items():
            settings = _with_value(settings, key, value)
        return settings


def _with_value[Group: Section](section: Group, key: str, value: Any) -> Group:
    name, _, rest = key.partition(".")
    return section.model_copy(update={name: _with_value(getattr(section, name), rest, value) if rest else value})


def _algorithm_fields() -> dict[str, Any]:
    choice = SharedSettings.model_fields["algorithm"]
    fields: dict[str, Any] = {"algorithm": (Literal[tuple(ALGORITHMS)], choice)}
    for algorithm in ALGORITHMS.values():
        for name, section in algorithm.sections().items():
            fields[name] = (section, section())
    return fields


if TYPE_CHECKING:  # so mypy refuses shared code that reads one algorithm's section
    Settings = SharedSettings
else:
    Settings = create_model("Settings", __base__=SharedSettings, __module__=__name__, **_algorithm_fields())


def leaves(section: type[Section] = Settings, prefix: str = "") -> dict[str, Any]:
    """Returns each setting's dotted key, with its pydantic field."""
    found: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            found |= leaves(type(field.default), f"{prefix}{name}.")
        else:
            found[prefix + name] = field
    return found


SAMPLER_KEYS = (
    "policy.generation.colocated",
    *(f"policy.generation.{kind}_parallel_size" for kind in ("tensor", "pipeline", "expert")),
)
"""These place and lay out the samplers that run apart."""
VALIDATION_SAMPLING_KEYS = tuple(f"policy.generation.val_{name}" for name in ("temperature", "top_p", "top_k"))

# These change no result. The model, tokenizer and data are told apart by their content and not by their names.
MAY_CHANGE_ON_RESUME = (
    *("output_dir", "dry_run", "cluster", "checkpointing", "logger"),
    *("env.timeout_seconds", "env.num_workers", "env.score_in_dry_run", "env.max_concurrency", "env.on_all_nodes"),
    *(f"env.judge.{key}" for key in ("base_url", "api_key_variable", "requests_per_minute", "max_retries")),
    *(f"{algorithm}.{key}" for algorithm in ALGORITHMS for key in LoopConfig.model_fields),
    *(f"{algorithm}.val_num_generations_per_prompt" for algorithm in ALGORITHMS),
    *(key for algorithm in ALGORITHMS.values() for key in algorithm.may_change_on_resume),
    *(f"data.{key}" for key in DataConfig.model_fields if key not in ("shuffle", "drop_last")),
    *(f"policy.{key}" for key in ("model_name", "tokenizer", "make_sequence_length_divisible_by", "sequence_packing")),
    "policy.generation.kv_cache_tokens",
    "policy.generation.recurrent_states",
    "policy.generation.balance_replicas",
    *SAMPLER_KEYS,
    *VALIDATION_SAMPLING_KEYS,
    "policy.kernels",
    "policy.optimizer.optimizer_cpu_offload",
    "policy.megatron_cfg.optimizer.optimizer_cpu_offload",
    *(f"policy.megatron_cfg.{key}" for key in MegatronConfig.model_fields if "parallel" in key),
    "policy.megatron_cfg.activation_checkpointing",
    "policy.dtensor_cfg",
    "policy.trust_remote_code",
    *(f"{scorer}.{key}" for scorer in (TEACHER, REWARD_MODEL) for key in ("model_name", *LAYOUT_KEYS)),
)


def nested(dotted: Mapping[str, Any]) -> dict[str, Any]:
    """Arranges values under dotted keys like `Settings`."""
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
