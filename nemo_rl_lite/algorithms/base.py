"""What an algorithm declares, and what the driver gives it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import batched
from typing import TYPE_CHECKING, ClassVar

from nemo_rl_lite.config.section import Count, CountOrZero, Section
from nemo_rl_lite.errors import ConfigIssue

if TYPE_CHECKING:
    from nemo_rl_lite.config.settings import Settings
    from nemo_rl_lite.data.prepare import PreparedData
    from nemo_rl_lite.driver.dataloader import DataLoader
    from nemo_rl_lite.driver.policy import Policy
    from nemo_rl_lite.driver.rollout.source import RolloutSource
    from nemo_rl_lite.driver.step_metrics import StepMetrics

VALIDATION_CHUNK_ROWS = 1024
"""Rows that are held in memory at once."""


class RowFormat(StrEnum):
    """What the data pipeline makes of a dataset's rows. The values are part of the keys of stored caches."""

    DEMONSTRATIONS = "sft"
    """Tokens with a loss mask, which `data.train.sample(row)` returns."""
    PROMPTS = "grpo"
    """Prompts to sample from, with their columns for the rewards."""
    PREFERENCES = "dpo"
    """A chosen and a rejected reply, each with a loss mask, which `data.train.pair(row, group)` returns."""
    SCORED_PAIRS = "rm"
    """The same for a model with a score head, which gives each whole conversation one number."""

    @property
    def holds_pairs(self) -> bool:
        return self in (RowFormat.PREFERENCES, RowFormat.SCORED_PAIRS)


class LoopConfig(Section):
    """The settings that every algorithm has: how long it trains, and when it validates."""

    max_num_steps: Count | None = None
    """Steps to train, for as many epochs as that takes. Wins over `max_num_epochs`."""
    max_num_epochs: Count = 1
    """Passes over the training rows."""
    stop_at_first_limit: bool = False
    """End at `max_num_steps` or after `max_num_epochs`, whichever comes first."""
    val_period: CountOrZero = 0
    """Validate every so many steps; 0 for never."""
    val_start_at: CountOrZero = 0
    """Leave out the periodic validations before this step."""
    val_at_start: bool = False
    """Validate before the first step."""
    val_at_end: bool | None = None
    """Validate after the last step. Unset: yes, if there are validation rows."""
    max_val_samples: Count | None = None
    """Validate on the first so many rows, of which each source of a mix gives its share. Unset: on all."""


@dataclass(frozen=True)
class Lag:
    """How far the samplers may run ahead of the trainers."""

    steps: int
    """The most steps between the weights that sample a token and those that train on it."""
    in_flight: bool
    """Whether new weights reach episodes that are under way. If not, the lag is fixed and a run is reproducible."""


class RolloutConfig(LoopConfig):
    """The settings of an algorithm that samples groups of completions."""

    num_prompts_per_step: Count = 32
    """Prompts in a step."""
    num_generations_per_prompt: Count = 8
    """Samples in each prompt's group."""
    max_rollout_turns: Count = 1
    """Turns of the model in one rollout. Each but the last may call tools."""
    val_num_generations_per_prompt: Count = 1
    """Samples for each validation prompt."""

    @property
    def prompts_per_batch(self) -> int:
        return self.num_prompts_per_step

    @property
    def samples_per_step(self) -> int:
        return self.num_prompts_per_step * self.num_generations_per_prompt

    @property
    def batches_vary(self) -> bool:
        """Whether a step may take more than one batch of prompts."""
        return False

    @property
    def lag(self) -> Lag | None:
        """None if sampling and training take turns."""
        return None


class Algorithm[Config: LoopConfig](ABC):
    """One training step and one validation. The loop around them logs, saves, resumes and exports.

    The class attributes and class methods are read before the run starts. An instance keeps nothing from one step to
    the next that a result depends on, because a checkpoint would not hold it.
    """

    name: ClassVar[str]
    """The value of `algorithm=`, and the name of the section that `config_class` describes."""
    config_class: ClassVar[type[LoopConfig]]
    other_sections: ClassVar[Mapping[str, type[Section]]] = {}
    row_format: ClassVar[RowFormat]
    may_change_on_resume: ClassVar[tuple[str, ...]] = ()
    """Dotted keys of its own settings that change no result."""
    learns_from_rewards: ClassVar[bool] = True
    """If false, an algorithm that samples needs no reward, and only logs any that it is given."""

    def __init__(self, policy: Policy, data: PreparedData, loader: DataLoader) -> None:
        self.policy = policy
        self.data = data
        self.loader = loader
        self.config: Config = policy.plan.settings.at(self.name)

    @classmethod
    def sections(cls) -> dict[str, type[Section]]:
        return {cls.name: cls.config_class, **cls.other_sections}

    @classmethod
    def needs_reference_model(cls, settings: Settings) -> bool:
        """Whether the workers keep the starting weights beside the trained ones."""
        return False

    @classmethod
    def check_settings(cls, settings: Settings) -> Iterable[ConfigIssue]:
        """Returns what is wrong with the algorithm's own settings."""
        return ()

    @classmethod
    def check_vocabulary(cls, settings: Settings, tokens: int) -> Iterable[ConfigIssue]:
        """The same, once it is known from how many tokens the model samples."""
        return ()

    @classmethod
    def unused_settings(cls, settings: Settings) -> dict[str, str]:
        """Returns the keys that have no effect in this run, each with the cause. A value for one is refused."""
        return {}

    @abstractmethod
    def step(self, step: int, learning_rate: float, metrics: StepMetrics) -> None:
        """Takes rows from `self.loader`, and makes at least one update. Steps count from 1."""

    @abstractmethod
    def validate(self, step: int, rows: Sequence[int], metrics: StepMetrics) -> None:
        """Adds `val/` metrics for these rows of `self.data.validation`."""


class SupervisedAlgorithm[Config: LoopConfig](Algorithm[Config]):
    """An algorithm that trains on the rows' own replies. It is validated by their negative log-likelihood."""

    row_format = RowFormat.DEMONSTRATIONS

    def validate(self, step: int, rows: Sequence[int], metrics: StepMetrics) -> None:
        validation = self.data.validation
        assert validation
        losses: dict[str, float] = defaultdict(float)
        tokens: Counter[str] = Counter()
        for chunk in batched(rows, VALIDATION_CHUNK_ROWS):
            samples = [validation.sample(row) for row in chunk]
            for row, sample, logprobs in zip(chunk, samples, self.policy.logprobs(samples), strict=True):
                source = validation.source(row)
                losses[source] -= float(logprobs.sum(dtype=float))
                tokens[source] += sample.trained_tokens
        metrics.values["val/loss"] = sum(losses.values()) / tokens.total()
        if validation.is_mix:
            for source, loss in losses.items():
                metrics.values[f"val/sources/{source}/loss"] = loss / tokens[source]


class RolloutAlgorithm[Config: RolloutConfig](Algorithm[Config]):
    """An algorithm that trains on its own samples. It is validated by their rewards."""

    row_format = RowFormat.PROMPTS

    def __init__(self, policy: Policy, data: PreparedData, loader: DataLoader, rollouts: RolloutSource) -> None:
        super().__init__(policy, data, loader)
        self.rollouts = rollouts

    def validate(self, step: int, rows: Sequence[int], metrics: StepMetrics) -> None:
        self.rollouts.validate(step, rows, metrics)
