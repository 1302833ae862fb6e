"""All that the sampler needs of a model. Each training backend provides it."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_rl_lite.worker.ops.attention_context import AttentionContext
from nemo_rl_lite.worker.ops.head import OutputLayer


@dataclass(frozen=True)
class ParallelGroups:
    """This rank's process groups. A kind of parallelism that is not used has a group of one rank."""

    tp: ProcessGroup
    pp: ProcessGroup
    ep: ProcessGroup
    stage: ProcessGroup
    """All ranks of this pipeline stage."""

    @property
    def is_first_stage(self) -> bool:
        return self.pp.rank() == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp.rank() == self.pp.size() - 1


class ModelStage(Protocol):
    """This rank's shard of one pipeline stage, which without PP is the whole model."""

    groups: ParallelGroups

    def forward(
        self, tokens: Tensor, context: AttentionContext, received: Tensor | None
    ) -> tuple[Tensor, OutputLayer | None]:
        """Returns the hidden states, and on the last stage the output layer.

        `received` is the hidden states of the stage before, as [tokens, 1, hidden size], and None on the first stage.
        Under SP these are of this TP rank's tokens. The last stage gives all, as [tokens, hidden size].
        """

    def inference_mode(self) -> AbstractContextManager[None]:
        """Sets the model up for sampling for a while."""

    def scratch_buffers(self) -> list[Tensor]:
        """Returns the tensors that `forward` writes to and may later replace, which a CUDA graph must keep alive."""

    def release_weights(self) -> bool:
        """Frees any weights that only sampling needs. Returns whether they will come back at other addresses."""
