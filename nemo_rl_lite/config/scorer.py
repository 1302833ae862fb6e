"""The settings of a scorer: a model that is not trained, such as a teacher or a reward model.

Each of its keys means what the same key does under `policy`.
"""

from math import lcm
from typing import Annotated, Literal

from pydantic import Field

from nemo_rl_lite.config.policy import SequencePackingConfig, TokenizerConfig
from nemo_rl_lite.config.section import Count, Home, Section

TEACHER = "teacher"
REWARD_MODEL = "env.reward_model"
LAYOUT_KEYS = ("trust_remote_code", "megatron_cfg", "dtensor_cfg", "sequence_packing")
"""These change no result."""


class ScorerMegatronConfig(Section):
    """A scorer's layout on the Megatron backend."""

    tensor_model_parallel_size: Count = 1
    """Its TP."""
    context_parallel_size: Count = 1
    """Its CP."""
    pipeline_model_parallel_size: Count = 1
    """Its PP."""
    expert_model_parallel_size: Count = 1
    """Its EP."""


class ScorerDTensorConfig(Section):
    """A scorer's layout on the DTensor backend, which shards its weights over all workers."""

    enabled: bool | None = None
    """Run it on the DTensor backend. Unset: only if Megatron's does not support the model."""
    tensor_parallel_size: Count = 1
    """Its TP."""
    context_parallel_size: Count = 1
    """Its CP."""
    cpu_offload: bool = False
    """Keep its weights in host memory."""


class ScorerConfig(Section):
    """A model that shares the trainers' devices, in a layout of its own."""

    model_name: Home | None = None
    """A folder or a Hub id, which may end in `@revision`."""
    trust_remote_code: bool = False
    """Run the Python files that come with the model."""
    precision: Literal["float32", "bfloat16"] | None = None
    """Unset: the policy's."""
    megatron_cfg: ScorerMegatronConfig = ScorerMegatronConfig()
    dtensor_cfg: ScorerDTensorConfig = ScorerDTensorConfig()
    sequence_packing: SequencePackingConfig = SequencePackingConfig()

    @property
    def least_workers(self) -> int:
        """The trainers must be a multiple of this. The sizes of the backend that is not in use are all 1."""
        megatron = self.megatron_cfg
        peers = megatron.tensor_model_parallel_size * megatron.context_parallel_size
        on_megatron = lcm(peers, megatron.expert_model_parallel_size) * megatron.pipeline_model_parallel_size
        return lcm(on_megatron, self.dtensor_cfg.tensor_parallel_size * self.dtensor_cfg.context_parallel_size)


class RewardModelConfig(ScorerConfig):
    """A model that `AutoModelForSequenceClassification` loads, whose one output is a reward."""

    weight: float = 1.0
    """Its weight beside those of `env.rewards`."""
    max_total_sequence_length: Annotated[int, Field(ge=2)] | None = None
    """In its own tokens. A longer sample gets no score. Unset: twice the policy's, or the model's limit if less."""
    tokenizer: TokenizerConfig = TokenizerConfig()
