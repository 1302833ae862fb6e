"""Chooses the backend, and reads the model as that backend sees it."""

from dataclasses import dataclass, replace

from nemo_rl_lite.config.settings import Settings
from nemo_rl_lite.errors import ConfigIssue, UnsupportedModel, UserError
from nemo_rl_lite.models import hub
from nemo_rl_lite.models.architecture import Architecture
from nemo_rl_lite.models.families import read_architecture
from nemo_rl_lite.models.traced import TracedModel
from nemo_rl_lite.preflight.rules import DEFAULT_MAX_LENGTH

ENABLED = "policy.dtensor_cfg.enabled"
ANOTHER_MODEL = "name another, as in policy.model_name=Qwen/Qwen2.5-1.5B-Instruct"


@dataclass(frozen=True)
class BackendChoice:
    """The settings, with `dtensor_cfg.enabled` set if that backend is to be used, and what reading the config gave."""

    settings: Settings
    architecture: Architecture | None = None
    """The model, if Megatron takes it."""
    why_not_megatron: str | None = None
    issue: ConfigIssue | None = None

    def read_model(self, precision: str) -> tuple[Architecture | None, list[ConfigIssue]]:
        if self.issue or self.architecture:
            return self.architecture, [self.issue] if self.issue else []
        try:
            return self._trace(precision), []
        except UserError as error:
            rule = " ".join(filter(None, (str(error), self._about_megatron)))
            return None, [ConfigIssue("policy.model_name", self.settings.policy.model_name, rule, ANOTHER_MODEL)]

    @property
    def _about_megatron(self) -> str | None:
        return self.why_not_megatron and f"The Megatron backend cannot take it either. {self.why_not_megatron}"

    def _trace(self, precision: str) -> TracedModel:
        from nemo_rl_lite.models.hf_modules.skeleton import ModelSource  # these import torch and transformers
        from nemo_rl_lite.models.hf_modules.trace import trace

        policy = self.settings.policy
        assert policy.model_name
        config = hub.find_file(policy.model_name, "config.json")
        assert config
        source = ModelSource(policy.model_name, config.parent, policy.trust_remote_code, self.settings.has_score_head)
        length = policy.max_total_sequence_length or DEFAULT_MAX_LENGTH
        model = trace(source, precision, length, policy.dtensor_cfg.span_attention)
        return replace(model, why_not_megatron=self.why_not_megatron)


def choose_backend(settings: Settings) -> BackendChoice:
    """Megatron takes the models of its families, unless the settings say otherwise."""
    name = settings.policy.model_name
    enabled = settings.policy.dtensor_cfg.enabled
    try:
        if not name:
            raise UserError("A model is required: a hub id or a folder.")
        config = hub.find_file(name, "config.json")
        if config is None:
            raise UserError(f"{name} has no config.json.")
        return BackendChoice(settings, None if enabled else read_architecture(config, settings.has_score_head))
    except UnsupportedModel as error:
        if enabled is None:
            return BackendChoice(settings.with_values({ENABLED: True}), why_not_megatron=str(error))
        return BackendChoice(settings, issue=ConfigIssue(ENABLED, False, str(error), f"{ENABLED}=true"))
    except UserError as error:
        return BackendChoice(settings, issue=ConfigIssue("policy.model_name", name, str(error), ANOTHER_MODEL))
