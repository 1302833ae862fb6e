"""The settings under `env`."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from nemo_rl_lite.config.scorer import RewardModelConfig
from nemo_rl_lite.config.section import Count, CountOrZero, Home, Positive, Section

DEFAULT_REWARDS = ["math"]
REWARD_MODEL_NAME = "reward_model"
"""Its name among the rewards."""


class JudgeConfig(Section):
    """The built-in reward `judge`, which asks a model behind an OpenAI-compatible endpoint."""

    base_url: str | None = None
    """The endpoint, up to where `/chat/completions` follows, such as `http://localhost:8000/v1`."""
    model: str | None = None
    """The name by which the endpoint knows the judging model."""
    api_key_variable: str | None = None
    """The name of the environment variable that holds the key. Unset: no key is sent."""
    prompt_file: Home | None = None
    """What the judge is asked, with `{prompt}`, `{completion}` and any `{column}`. Unset: how good the reply is."""
    max_score: Positive = 10.0
    """The judge's best score, which gives a reward of 1."""
    request: dict[str, Any] = {}
    """More fields for each request, such as `temperature` or `max_tokens`."""
    requests_per_minute: Positive | None = None
    """The rate limit, with retries counted. Unset: none."""
    max_retries: CountOrZero = 4
    """Further tries of a request that fails, or whose reply has no score."""


class EnvConfig(Section):
    """The environment that the model acts in, the tools that it may call, and the rewards that score it."""

    environment: Home | Annotated[dict[str, Home | None], Field(min_length=1)] | None = None
    """`file.py:Class`, `module:Class`, `openenv` or `reasoning_gym`; or names for several, as a mapping."""
    environment_kwargs: dict[str, Any] = {}
    """Arguments for the class. With several environments, a mapping from each name to its arguments."""
    rewards: list[Home] = DEFAULT_REWARDS
    """Each is a built-in's name, `module:function` or `file.py:function`. The default is none with an environment, with
    a reward model, and in distillation."""
    reward_weights: list[float] | None = None
    """One weight for each reward. Unset: 1 each."""
    reward_kwargs: dict[str, dict[str, Any]] = {}
    """Arguments for reward functions, under each function's own name."""
    judge: JudgeConfig = JudgeConfig()
    reward_model: RewardModelConfig = RewardModelConfig()
    tools: list[Home] = []
    """Python functions that the model may call, named like rewards."""
    timeout_seconds: Positive = 30.0
    """The longest that one call of a reward, a tool or an environment may take."""
    max_concurrency: Count | None = None
    """The most environments that are open at once, and the most async calls in flight. Unset: 512 for each node."""
    num_workers: Count | None = None
    """Processes on a node that run blocking rewards and tools. Unset: half the cores, and at most 16."""
    on_all_nodes: bool | None = None
    """Spread those processes and the environments over the run's nodes. Unset: only if there is an environment."""
    score_in_dry_run: bool = True
    """A dry run plays one turn in each environment and calls your own rewards, with a made-up completion."""

    @model_validator(mode="before")
    @classmethod
    def _default_rewards(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("rewards") is None:
            reward_model = given.get("reward_model")
            has_reward_model = isinstance(reward_model, dict) and reward_model.get("model_name")
            return given | {"rewards": [] if given.get("environment") or has_reward_model else DEFAULT_REWARDS}
        return given

    @property
    def weighted_rewards(self) -> list[tuple[str, float]]:
        """Each reward's name and weight, with any reward model last."""
        rewards = list(zip(self.rewards, self.reward_weights or [1.0] * len(self.rewards), strict=True))
        return [*rewards, (REWARD_MODEL_NAME, self.reward_model.weight)] if self.reward_model.model_name else rewards

    @property
    def gives_rewards(self) -> bool:
        return bool(self.weighted_rewards or self.environment)

    @property
    def environments(self) -> dict[str, str | None]:
        """Each environment's class by its name. None stands for rows that need only the rewards and tools."""
        if isinstance(self.environment, str):
            return {self.environment.rpartition(":")[2]: self.environment}
        return self.environment or {}

    @property
    def names_environments(self) -> bool:
        """Whether each source or row chooses its environment."""
        return isinstance(self.environment, dict)

    @property
    def code(self) -> list[str]:
        """The names of all functions and classes that the run loads."""
        return [*self.rewards, *self.tools, *filter(None, self.environments.values())]

    def kwargs_of(self, environment: str) -> dict[str, Any]:
        return self.environment_kwargs.get(environment, {}) if self.names_environments else self.environment_kwargs
