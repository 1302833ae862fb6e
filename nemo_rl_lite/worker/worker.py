"""One rank: a plain class, which knows nothing of Ray. It trains, or samples, or does both in turn."""

import resource
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from nemo_rl_lite.errors import RunError
from nemo_rl_lite.models.classifier import Classifier
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.batch import Shard
from nemo_rl_lite.protocol.interfaces import (
    NEVER,
    Completions,
    GenerationCalls,
    Meeting,
    Pause,
    TrainCalls,
    WeightCalls,
)
from nemo_rl_lite.protocol.losses import Loss
from nemo_rl_lite.protocol.types import Completion, Request, SamplingParams, StopCriteria, Update
from nemo_rl_lite.storage import checksums
from nemo_rl_lite.storage.atomic_files import naming
from nemo_rl_lite.worker.backends import GenerationBackend, TrainBackend
from nemo_rl_lite.worker.objective import HeadInputs, Objective, added_up
from nemo_rl_lite.worker.ops.peak import peak_flops
from nemo_rl_lite.worker.transfer.weight_transfer import WeightTransfer


def worker_class(plan: Plan) -> Callable[[Plan, int, str, Path], object]:
    """Also imports the backend."""
    if isinstance(plan.model, Classifier):
        from nemo_rl_lite.worker.classifier import ClassifierWorker

        return ClassifierWorker
    backend_class(plan)
    return Worker


def backend_class(plan: Plan) -> Callable[[Plan, int, str, Path], TrainBackend]:
    """Imports only the backend in use, since each takes seconds."""
    if plan.traced:
        from nemo_rl_lite.worker.dtensor.backend import DTensorBackend

        return DTensorBackend
    from nemo_rl_lite.worker.megatron.backend import MegatronBackend

    return MegatronBackend


class Worker(GenerationCalls, TrainCalls, WeightCalls):
    """Answers the driver's calls with a training backend and a generation backend."""

    def __init__(self, plan: Plan, rank: int, rendezvous: str, model_folder: Path) -> None:
        self.plan = plan
        self.rank = rank
        self.backend: TrainBackend = backend_class(plan)(plan, rank, rendezvous, model_folder)
        self.sampler: GenerationBackend = self.backend.build_sampler()
        self._transfer = WeightTransfer(plan, rank)
        self._is_sampling = False
        self._stored_logprobs: dict[str, dict[int, np.ndarray]] = {}
        """By name, and then by the shard's key. Only ranks that hold the head have any."""

    def sample(
        self,
        requests: Sequence[Request],
        sampling: SamplingParams,
        stops: StopCriteria | None,
        continues: bool,
        pause: Pause = NEVER,
        ended: Sequence[int] = (),
    ) -> dict[int, Completion]:
        if self.plan.is_sampler and self.sampler.version is None:
            raise RunError("This sampler does not hold one whole version of the trainers' weights.")
        if not self._is_sampling:  # once only: it is a collective, and later calls do not go to all replicas alike
            self.backend.prepare_for_sampling()
            self._is_sampling = True
        return Completions(self.sampler.sample(requests, sampling, stops, continues, pause, ended))

    def logprobs(self, shard: Shard, sampling: SamplingParams, reference: bool) -> np.ndarray | None:
        self._end_sampling()
        results = self.backend.forward([shard.microbatches()], sampling, reference, HeadInputs.target_logprobs)
        return _on_host(results[0]) if results else None

    def top_logprobs(self, shard: Shard, sampling: SamplingParams, count: int) -> tuple[np.ndarray, np.ndarray] | None:
        self._end_sampling()
        results = self.backend.forward([shard.microbatches()], sampling, False, lambda one: one.top_logprobs(count))
        if not results:
            return None
        ids, logprobs = zip(*results[0], strict=True)
        return _on_host(ids), _on_host(logprobs)

    def store_logprobs(self, name: str, sampling: SamplingParams, reference: bool, *shards: Shard) -> None:
        self._end_sampling()
        if reference:
            shards = tuple(shard.without_routing() for shard in shards)
        batches = [shard.microbatches() for shard in shards]
        results = self.backend.forward(batches, sampling, reference, HeadInputs.target_logprobs)
        if results is not None:
            keys = [shard.key for shard in shards]
            self._stored_logprobs[name] = dict(zip(keys, map(_on_host, results), strict=True))

    def evaluate(self, shard: Shard, stored: Sequence[str], sampling: SamplingParams, loss: Loss) -> dict[str, float]:
        self._end_sampling()
        microbatches = self._with_stored_logprobs(shard, stored).microbatches()
        results = self.backend.forward([microbatches], sampling, False, Objective(loss, denominator=1).sums)
        return added_up(results[0]) if results else {}

    def train_step(
        self,
        shard: Shard,
        stored: Sequence[str],
        sampling: SamplingParams,
        loss: Loss,
        denominator: float,
        learning_rate: float,
    ) -> Update:
        self._end_sampling()
        microbatches = self._with_stored_logprobs(shard, stored).microbatches()
        sums, expert_imbalance = self.backend.forward_backward(microbatches, sampling, loss, denominator)
        started = time.perf_counter()
        grad_norm = self.backend.optimizer_step(learning_rate)
        if self.plan.device == "cuda":
            torch.cuda.synchronize()
        return Update(sums, grad_norm, time.perf_counter() - started, self._peak_memory(), expert_imbalance)

    def send_weights(self, meeting: Meeting) -> str | None:
        return self._transfer.run(meeting, self.backend.trained_pieces())

    def receive_weights(self, meeting: Meeting, version: int) -> str | None:
        self.sampler.version = None
        failure = self._transfer.run(meeting, self.backend.trained_pieces())
        if not failure:
            self.backend.prepare_for_sampling()
            self.sampler.version = version
        return failure

    def ping(self) -> None:
        pass

    def export_weights(self, folder: Path, base_model: str) -> None:
        self._end_sampling()
        with naming(folder):
            self.backend.export_weights(folder, base_model)

    def start_saving(self, tmp_dir: Path, final_dir: Path) -> None:
        self.backend.start_saving(tmp_dir, final_dir)

    def is_saved(self, wait: bool) -> bool:
        return self.backend.is_saved(wait)

    def saving_progress(self) -> object:
        return self.backend.saving_progress()

    def load(self, folder: Path) -> None:
        self._end_sampling()
        self.backend.load(folder)

    def checksums(self, files: list[Path]) -> dict[Path, int]:
        return {file: checksums.of_file(file) for file in files}

    def peak_flops(self) -> float:
        return peak_flops(self.plan)

    def start_profile(self) -> None:
        self._profiler = torch.profiler.profile()
        self._profiler.start()

    def stop_profile(self, file: Path) -> None:
        self._profiler.stop()
        self._profiler.export_chrome_trace(str(file))

    def _end_sampling(self) -> None:
        self.sampler.release()
        self._is_sampling = False

    def _with_stored_logprobs(self, shard: Shard, names: Sequence[str]) -> Shard:
        for name, by_key in self._stored_logprobs.items():
            if name in names:
                if shard.key not in by_key:
                    raise RunError(f"This batch's {name} were replaced by a later call of store_logprobs.")
                shard = shard.with_logprobs(name, by_key[shard.key])
        return shard

    def _peak_memory(self) -> int:
        """Returns the largest peak of any rank, in bytes."""
        if self.plan.device == "cuda":
            local_peak = torch.cuda.max_memory_allocated()
        else:
            local_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.tensor(local_peak, device=self.plan.device)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        return int(peak)


def _on_host(by_microbatch: Sequence[torch.Tensor]) -> np.ndarray:
    return torch.cat(list(by_microbatch)).cpu().numpy()
