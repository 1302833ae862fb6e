"""The calls that the driver makes on workers. `worker.Worker` implements them, and `driver.WorkerGroup` sends them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from nemo_rl_lite.protocol.batch import Shard
from nemo_rl_lite.protocol.losses import Loss
from nemo_rl_lite.protocol.types import Completion, Request, SamplingParams, StopCriteria, Update


@dataclass(frozen=True)
class Pause:
    """When a replica comes back to the driver although it has unfinished requests. 0 turns a rule off."""

    at_unfinished: int = 0
    """Once no more than this many are left. Replicas that share experts would get out of step by it."""
    after_bursts: int = 0
    """After this many bursts of decode steps."""

    def is_due(self, bursts: int, unfinished: int) -> bool:
        has_room = self.at_unfinished > 0 and unfinished <= self.at_unfinished
        return has_room or bursts == self.after_bursts


NEVER = Pause()


class Completions(dict[int, Completion]):
    """Completions by seed. They travel as two long arrays, since Ray takes its time over each array that it carries."""

    def __reduce__(self) -> tuple[Any, ...]:
        if not self:
            return Completions, ()
        rest = [
            (seed, len(one.tokens), one.stopped, one.routes, one.routing, one.versions) for seed, one in self.items()
        ]
        tokens = np.concatenate([completion.tokens for completion in self.values()])
        logprobs = np.concatenate([completion.logprobs for completion in self.values()])
        return _split_completions, (tokens, logprobs, rest)


def _split_completions(tokens: np.ndarray, logprobs: np.ndarray, rest: Sequence[tuple[Any, ...]]) -> Completions:
    completions = Completions()
    start = 0
    for seed, length, *others in rest:
        span = slice(start, start + length)
        completions[seed] = Completion(tokens[span], logprobs[span], *others)
        start += length
    return completions


class GenerationCalls(Protocol):
    """Calls on the ranks of one replica, which is a whole copy of the model."""

    def sample(
        self,
        requests: Sequence[Request],
        sampling: SamplingParams,
        stops: StopCriteria | None,
        continues: bool,
        pause: Pause = NEVER,
        ended: Sequence[int] = (),
    ) -> dict[int, Completion]:
        """Adds requests, and decodes until all are finished or `pause` is due. Returns the finished ones by seed.

        With `continues` the replica keeps its KV cache and its unfinished requests from the call before. `ended` has
        the seeds of samples that will take no more turns, whose part of the cache is then free. Without `stops`, the
        last ones hold.
        """


class TrainCalls(Protocol):
    """Calls that all ranks must make together. The ranks of one DP rank get the same shard."""

    def logprobs(self, shard: Shard, sampling: SamplingParams, reference: bool) -> np.ndarray | None:
        """Returns the log-probs of the shard's trained tokens on the last pipeline stage, and None on the others."""

    def top_logprobs(self, shard: Shard, sampling: SamplingParams, count: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns in the same way the likeliest ids in each trained token's place, and their log-probs."""

    def store_logprobs(self, name: str, sampling: SamplingParams, reference: bool, *shards: Shard) -> None:
        """Keeps the shards' log-probs under `name`, in place of all that had that name before."""

    def evaluate(self, shard: Shard, stored: Sequence[str], sampling: SamplingParams, loss: Loss) -> dict[str, float]:
        """Returns the sums that `train_step` would, and changes nothing."""

    def train_step(
        self,
        shard: Shard,
        stored: Sequence[str],
        sampling: SamplingParams,
        loss: Loss,
        denominator: float,
        learning_rate: float,
    ) -> Update:
        """Makes one update, with the log-probs named in `stored` as values. Its metrics are this DP rank's sums."""

    def export_weights(self, folder: Path, base_model: str) -> None: ...

    def start_saving(self, tmp_dir: Path, final_dir: Path) -> None:
        """Starts to write a checkpoint in the background, which is renamed once it is whole."""

    def is_saved(self, wait: bool) -> bool: ...

    def load(self, folder: Path) -> None: ...

    def checksums(self, files: list[Path]) -> dict[Path, int]: ...

    def peak_flops(self) -> float: ...

    def start_profile(self) -> None: ...

    def stop_profile(self, file: Path) -> None: ...


@dataclass(frozen=True)
class Meeting:
    """How the trainers' and the samplers' ranks form the group in which weights travel. The trainers come first."""

    address: str
    """An init method of `torch.distributed`. A rank keeps its group for as long as it is given the same meeting."""
    size: int
    first_rank: int = 0
    """The place of the first of the called ranks."""


class WeightCalls(Protocol):
    """The calls of a weight update, which all ranks of the meeting make together.

    Each returns None, or why it gave a peer up. The rank is then still sound, but the meeting is over.
    """

    def send_weights(self, meeting: Meeting) -> str | None: ...

    def receive_weights(self, meeting: Meeting, version: int) -> str | None:
        """Unfinished requests go on under the new weights, with the keys and values that they have cached."""

    def ping(self) -> None: ...


@dataclass(frozen=True)
class Call:
    """One of the calls above, on its way to a rank."""

    method: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    wants_result: bool

    def run(self, worker: object) -> Any:
        result = getattr(worker, self.method)(*self.args, **self.kwargs)
        return result if self.wants_result else None
