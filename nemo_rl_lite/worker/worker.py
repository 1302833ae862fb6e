"""One rank: a plain class, which knows nothing of Ray. Sampling and training take turns in its memory."""

import resource
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from nemo_rl_lite.models import hub
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.types import Completion, Loss, Request, SamplingParams, StopCriteria, Update
from nemo_rl_lite.storage import checksums
from nemo_rl_lite.storage.atomic_files import naming
from nemo_rl_lite.worker.generation.sampler import Sampler
from nemo_rl_lite.worker.megatron import distributed, exporter, weights
from nemo_rl_lite.worker.megatron.checkpoint_io import Checkpointer
from nemo_rl_lite.worker.megatron.lora import Adapters
from nemo_rl_lite.worker.megatron.model import build_model
from nemo_rl_lite.worker.megatron.optimizer import Optimizer
from nemo_rl_lite.worker.megatron.trainer import Microbatches, Trainer
from nemo_rl_lite.worker.megatron.weight_map import own_mapping
from nemo_rl_lite.worker.ops.peak import peak_flops
from nemo_rl_lite.worker.ops.rope import Rope


class Worker:
    def __init__(self, plan: Plan, rank: int, rendezvous: str, model_folder: Path) -> None:
        self.plan, self.rank = plan, rank
        distributed.join(plan, rank, rendezvous)
        model_folder = hub.on_this_node(plan.model_name, model_folder)
        self.model, rope = build_model(plan), Rope(plan, model_folder)
        self.mapping = own_mapping(plan)
        weights.load_weights(plan, self.model, self.mapping, model_folder)
        self.adapters = Adapters(plan, self.model, self.mapping) if plan.uses_lora else None
        self.trained = self.adapters.mapping if self.adapters else self.mapping
        self.sampler = Sampler(plan, self.model, rope)
        if plan.trains:
            self.optimizer = Optimizer(plan, self.model)
            self.trainer = Trainer(plan, self.optimizer.ddp, rope)
            self.checkpointer = Checkpointer(self.model, self.optimizer, self.trained)

    def sample(
        self, requests: Sequence[Request], distribution: SamplingParams, stops: StopCriteria, continues: bool
    ) -> list[Completion] | None:
        if self.plan.trains:
            self.optimizer.finish_param_gather()
            if self.plan.frees_gradients:
                self.optimizer.free_gradients()
        completions = self.sampler.sample(requests, distribution, stops, continues)
        return completions if self.rank in range(0, self.plan.layout.stage_size, self.plan.layout.tp) else None

    def logprobs(self, microbatches: Microbatches, distribution: SamplingParams, reference: bool) -> list[np.ndarray]:
        self.sampler.release()
        self.optimizer.finish_param_gather()
        as_at_the_start = self.adapters.off if self.adapters else self.optimizer.reference_weights
        with as_at_the_start() if reference else nullcontext():
            return self.trainer.logprobs(microbatches, distribution)

    def train_step(
        self, microbatches: Microbatches, distribution: SamplingParams, loss: Loss, denominator: float, rate: float
    ) -> Update:
        self.sampler.release()
        self.optimizer.zero_gradients()
        sums, imbalance = self.trainer.backward(microbatches, distribution, loss, denominator)
        started = time.perf_counter()
        norm = self.optimizer.step(rate)
        torch.cuda.synchronize()
        return Update(sums, norm, time.perf_counter() - started, self._peak_memory(), imbalance)

    def export_weights(self, folder: Path, base_model: str) -> None:
        self.sampler.release()
        self.optimizer.finish_param_gather()
        adapters = self.adapters.mapping if self.adapters else []
        with naming(folder):
            exporter.export(self.plan, self.model, self.mapping, adapters, base_model, folder)

    def start_saving(self, draft: Path, final: Path) -> None:
        self.checkpointer.start_saving(draft, final)

    def is_saved(self, wait: bool) -> bool:
        return self.checkpointer.is_saved(wait)

    def saving_progress(self) -> object:
        return self.checkpointer.progress() if self.plan.trains else None

    def load(self, folder: Path) -> None:
        self.sampler.release()
        self.checkpointer.load(folder)

    def checksums(self, files: list[Path]) -> dict[Path, int]:
        return {file: checksums.of_file(file) for file in files}

    def peak_flops(self) -> float:
        return peak_flops(self.plan)

    def start_profile(self) -> None:
        if self.rank == 0:
            self._profiler = torch.profiler.profile()
            self._profiler.start()

    def stop_profile(self, file: Path) -> None:
        if self.rank == 0:
            self._profiler.stop()
            self._profiler.export_chrome_trace(str(file))

    def _peak_memory(self) -> int:
        """Of any rank."""
        on_gpu = self.plan.device == "cuda"
        own = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        dist.all_reduce(peak := torch.tensor(own, device=self.plan.device), dist.ReduceOp.MAX)
        return int(peak)
