"""A NeMo-RL config as dotted keys with resolved values, without the sections that are switched off."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl_lite.config.nemo_rl_keys import ALGORITHM_SECTIONS, SCORER_SECTIONS
from nemo_rl_lite.config.settings import is_under
from nemo_rl_lite.conversion.files import leaves_of, read_config
from nemo_rl_lite.errors import UserError

ROLES = ("train", "validation")
ENGINE_SECTIONS = {
    "vllm": ("vllm_cfg", "vllm_kwargs"),
    "dynamo": ("vllm_cfg", "vllm_kwargs", "dynamo_cfg"),
    "sglang": ("sglang_cfg",),
    "trtllm": ("trtllm_cfg", "trtllm_kwargs"),
    "megatron": ("mcore_generation_config",),
}
MATH_ENVIRONMENTS = ("math", "math_default", "dapo")
CHOSEN_BY_NAME = (*MATH_ENVIRONMENTS, "reward_model", "math_multi_reward", "code", "code_jaccard", "nemo_gym")
"""The environments that count only if a dataset names them. Any other may have a script of its own that runs it."""
READ_WHEN_DISABLED = ("checkpointing", "policy.sequence_packing", "policy.generation.colocated")
DEFAULTS: dict[str, dict[str, Any]] = {
    "grpo": {
        "grpo.num_generations_per_prompt": 16,
        "grpo.use_leave_one_out_baseline": True,
        "grpo.val_period": 10,
        "grpo.max_val_samples": 256,
        "loss_fn.reference_policy_kl_penalty": 0.01,
        "loss_fn.kl_input_clamp_value": 20.0,
        "loss_fn.kl_output_clamp_value": 10.0,
    },
    "sft": {"sft.max_num_steps": 60},
    "distillation": {
        "distillation.num_prompts_per_step": 128,
        "distillation.max_num_steps": 1000,
        "distillation.max_num_epochs": 10,
    },
}
"""NeMo-RL's, where they are known to differ from ours. Its example files spell all of them out."""


@dataclass(frozen=True)
class Unresolved:
    """Stands for a value whose interpolation fails. That matters only if the value is needed."""

    cause: str


class NemoConfig:
    """A file with the command line's values in it, which its interpolations see."""

    def __init__(self, file: Path, typed: Mapping[str, Any]) -> None:
        self.file = file
        self.typed = {_by_its_older_name(key): value for key, value in leaves_of(typed)}
        config = read_config(file)
        self.written = dict(_resolved(config))
        """The file's own values, before anything was typed."""
        for key, value in typed.items():
            section, _, name = key.rpartition(".")
            try:
                if name == "data_path" and isinstance(self.written.get(section), list):
                    OmegaConf.update(config, section, {}, merge=False)  # one path takes the place of a whole list
                merges = isinstance(value, dict) and not isinstance(self.written.get(key), list)
                OmegaConf.update(config, key, value, merge=merges, force_add=True)
            except (OmegaConfBaseException, TypeError, ValueError) as error:
                raise UserError(f"{key} cannot be set in {file}: {str(error).splitlines()[0]}") from None
        self.values = {_by_its_older_name(key): value for key, value in _resolved(config)}
        self.algorithms = [name for name in ALGORITHM_SECTIONS if name in config and name not in self.values]
        self.defaulted = self._missing_defaults()
        self.values |= self.defaulted
        self.switched_off: list[str] = []
        for section in list(self._disabled_sections()):
            self._switch_off(section)
        for section in list(self._sections_without_use()):
            self._switch_off(section)

    @property
    def samples(self) -> bool:
        return not {"grpo", "distillation"}.isdisjoint(self.algorithms)

    def is_typed(self, key: str) -> bool:
        return any(is_under(key, typed) for typed in self.typed)

    def section(self, name: str) -> dict[str, Any]:
        return {key.removeprefix(f"{name}."): value for key, value in self.values.items() if key.startswith(f"{name}.")}

    def sources(self, role: str) -> list[dict[str, Any]]:
        """Returns each dataset of `data.train` or `data.validation`, with what `data.default` adds to it."""
        listed = self.values.get(f"data.{role}")
        own = listed if isinstance(listed, list) else [self.section(f"data.{role}")]
        return [self.section("data.default") | source for source in own if source and isinstance(source, dict)]

    def items(self) -> Iterator[tuple[str, Any]]:
        """Yields each key with its value. Those in a list of datasets come as if each were the only one."""
        for key, value in self.values.items():
            is_list = key.removeprefix("data.") in ROLES and isinstance(value, list)
            if is_list and all(isinstance(source, dict) for source in value):
                yield from ((f"{key}.{name}", item) for source in value for name, item in source.items())
            else:
                yield key, value

    def _missing_defaults(self) -> dict[str, Any]:
        if len(self.algorithms) != 1:
            return {}
        [name] = self.algorithms
        defaults = {f"{name}.seed": 42, f"{name}.val_at_end": False} | DEFAULTS.get(name, {})
        if self.section("async_rl"):
            defaults |= {"async_rl.sampler.name": "in_order", "async_rl.sampler.max_lookahead_versions": 1}
        return {key: value for key, value in defaults.items() if key not in self.values}

    def _disabled_sections(self) -> Iterator[str]:
        for key, value in self.values.items():
            section, _, name = key.rpartition(".")
            if name == "enabled" and value is False and section not in READ_WHEN_DISABLED:
                yield section

    def _sections_without_use(self) -> Iterator[str]:
        values = self.values
        if values.get("policy.megatron_cfg.enabled"):
            yield from ("policy.optimizer", "policy.scheduler")
        if values.get("policy.generation.colocated.enabled") is not False:
            yield "policy.generation.colocated.resources"
        if not self.samples:
            yield from ("policy.generation", "env")
        in_use = ENGINE_SECTIONS.get(str(values.get("policy.generation.backend") or "vllm"), ())
        for names in ENGINE_SECTIONS.values():
            yield from (f"policy.generation.{name}" for name in names if name not in in_use)
        for scorer in SCORER_SECTIONS:
            for name in ("generation", "optimizer", "scheduler", "megatron_cfg.optimizer", "megatron_cfg.scheduler"):
                yield f"{scorer}.{name}"
        named = {str(source.get("env_name") or "math") for role in ROLES for source in self.sources(role) or [{}]}
        yield from (f"env.{name}" for name in CHOSEN_BY_NAME if name not in named)

    def _switch_off(self, section: str) -> None:
        kept = {key: value for key, value in self.values.items() if not is_under(key, section)}
        if len(kept) < len(self.values):
            self.switched_off.append(section)
        self.values = kept


def _by_its_older_name(key: str) -> str:
    return key.replace(".automodel_cfg.", ".dtensor_cfg.")


def _resolved(config: DictConfig, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A list is one value, and an empty section has none."""
    for name in config:
        key = f"{prefix}{name!s}"
        try:
            value = config[name]
            if isinstance(value, DictConfig):
                yield from _resolved(value, f"{key}.")
            else:
                yield key, OmegaConf.to_container(value, resolve=True) if OmegaConf.is_list(value) else value
        except OmegaConfBaseException as error:
            yield key, Unresolved(str(error).splitlines()[0])
