"""What a worker needs from the code that trains its model, and from the code that samples from it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from torch import Tensor

from nemo_rl_lite.protocol.interfaces import GenerationCalls
from nemo_rl_lite.protocol.losses import Loss
from nemo_rl_lite.protocol.types import Sample, SamplingParams
from nemo_rl_lite.worker.objective import ReadHead

type Microbatches = Sequence[Sequence[Sample]]


class WeightPiece(NamedTuple):
    """A view of a rank's weights that is one box of a whole tensor."""

    name: str
    offset: tuple[int, ...]
    tensor: Tensor


class GenerationBackend(GenerationCalls, Protocol):
    """One rank's part of a sampler."""

    version: int | None
    """That of the weights, which each new token gets. None on the trainer's own weights."""

    def release(self) -> None:
        """Drops the KV cache. It must be called before the trainer changes the weights."""


class TrainBackend(Protocol):
    """One rank's part of a model and its optimizer. All ranks make the same calls in the same order."""

    def build_sampler(self) -> GenerationBackend:
        """Returns a sampler that reads this model's own weights."""

    def prepare_for_sampling(self) -> None:
        """Makes the weights current, and frees the memory that only training needs."""

    def forward[Result](
        self, batches: Sequence[Microbatches], sampling: SamplingParams, reference: bool, read: ReadHead[Result]
    ) -> list[list[Result]] | None:
        """Returns what `read` gives for each batch's microbatches, or None on a rank that does not hold the head."""

    def forward_backward(
        self, microbatches: Microbatches, sampling: SamplingParams, loss: Loss, denominator: float
    ) -> tuple[dict[str, float], float]:
        """Computes the gradient. Returns this DP rank's sums of the loss's metrics, and the experts' imbalance."""

    def optimizer_step(self, learning_rate: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, no weight has changed."""

    def trained_pieces(self) -> list[WeightPiece]:
        """Returns this rank's part of all that training changes, always in the same order. It may be written to."""

    def export_weights(self, folder: Path, base_model: str) -> None: ...

    def start_saving(self, tmp_dir: Path, final_dir: Path) -> None: ...

    def is_saved(self, wait: bool) -> bool: ...

    def saving_progress(self) -> object:
        """Returns a value that changes for as long as a checkpoint grows. Another thread calls this."""

    def load(self, folder: Path) -> None: ...
