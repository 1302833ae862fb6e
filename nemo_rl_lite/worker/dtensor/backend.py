"""The `TrainBackend` on transformers' own modules and FSDP2."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl_lite.models import hub
from nemo_rl_lite.models.hf_modules.files import ModelFiles, write_adapted_model, write_model
from nemo_rl_lite.models.hf_modules.skeleton import ModelSource
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.losses import Loss
from nemo_rl_lite.protocol.types import SamplingParams
from nemo_rl_lite.worker.backends import GenerationBackend, Microbatches, TrainBackend, WeightPiece
from nemo_rl_lite.worker.dtensor.checkpoint_io import Checkpointer
from nemo_rl_lite.worker.dtensor.fsdp import ShardedModel
from nemo_rl_lite.worker.dtensor.groups import Groups
from nemo_rl_lite.worker.dtensor.model import RankModel, skeleton_for
from nemo_rl_lite.worker.dtensor.optimizer import Optimizer
from nemo_rl_lite.worker.dtensor.plain_sampler import PlainSampler
from nemo_rl_lite.worker.dtensor.stage import GatheredStage
from nemo_rl_lite.worker.dtensor.tp_check import check_tensor_parallel
from nemo_rl_lite.worker.dtensor.trainer import Trainer
from nemo_rl_lite.worker.generation.sampler import Sampler
from nemo_rl_lite.worker.objective import Objective, ReadHead
from nemo_rl_lite.worker.ops import process
from nemo_rl_lite.worker.ops.rope import Rope


class DTensorBackend(TrainBackend):
    """One rank's shard of the model and, if the plan trains, its optimizer and checkpoints."""

    def __init__(self, plan: Plan, rank: int, rendezvous: str, model_folder: Path) -> None:
        self.plan = plan
        process.join(plan, rank, rendezvous)
        self.groups = Groups.create(plan.layout)
        folder = hub.on_this_node(plan.model_name, model_folder)
        self.source = ModelSource(
            plan.model_name, folder, plan.settings.policy.trust_remote_code, plan.settings.has_score_head
        )
        with ExitStack() as stack:
            files = self._open_files(stack)
            self.sharded = ShardedModel(RankModel(plan, files.skeleton, self.groups.tp), files, self.groups.fsdp)
        if plan.layout.tp > 1:
            check_tensor_parallel(self.sharded)
        self.rope = Rope(plan, folder)  # which turns nothing, and gives attention its scale
        self.trainer = Trainer(self.sharded, self.groups, self.rope)
        sampling_model = RankModel(plan, skeleton_for(plan, self.source), self.groups.tp)
        self.stage = GatheredStage(sampling_model, self.sharded, self.groups)
        if plan.trains:
            self.optimizer = Optimizer(self.sharded)
            self.checkpointer = Checkpointer(self.optimizer)

    def build_sampler(self) -> GenerationBackend:
        return Sampler(self.plan, self.stage, self.rope) if self.plan.packs else PlainSampler(self.stage)

    def prepare_for_sampling(self) -> None:
        self.sharded.drop_gradients()
        self.stage.gather_weights()

    def forward[Result](
        self, batches: Sequence[Microbatches], sampling: SamplingParams, reference: bool, read: ReadHead[Result]
    ) -> list[list[Result]]:
        with self._starting_weights() if reference else nullcontext():
            return [self.trainer.forward(microbatches, sampling, read) for microbatches in batches]

    def forward_backward(
        self, microbatches: Microbatches, sampling: SamplingParams, loss: Loss, denominator: float
    ) -> tuple[dict[str, float], float]:
        return self.trainer.backward(microbatches, sampling, Objective(loss, denominator)), 0.0

    def optimizer_step(self, learning_rate: float) -> float:
        return self.optimizer.step(learning_rate)

    def trained_pieces(self) -> list[WeightPiece]:
        """They are FSDP's own shards, so nothing is gathered for an update."""
        sharded = self.sharded
        pieces = []
        for name, shard in sharded.model.shards.items():
            if sharded.model.is_adapter(name) == self.plan.uses_lora:
                views = shard.pieces(sharded.rows(name), sharded.first_row(name))
                pieces += [WeightPiece(name, offset, view) for offset, view in views]
        return pieces

    def export_weights(self, folder: Path, base_model: str) -> None:
        """The first rank writes. All ranks gather each trained tensor when its turn comes."""
        sharded = self.sharded
        is_writer = dist.get_rank() == 0

        def fetch(name: str) -> Tensor:
            return sharded.whole(name, sharded.rows(name).to(getattr(torch, self.plan.precision)))

        with ExitStack() as stack:
            files = self._open_files(stack)
            if self.plan.uses_lora:
                adapters = {sharded.model.shards[name].stored_name: fetch(name).cpu() for name in sharded.trained}
                if is_writer:
                    write_adapted_model(files, adapters, self.plan.settings.policy.lora.alpha, base_model, folder)
            elif is_writer:
                write_model(files, set(sharded.trained), fetch, folder)
            else:
                for name in files.export_order(set(sharded.trained)):
                    fetch(name)

    def start_saving(self, tmp_dir: Path, final_dir: Path) -> None:
        self.checkpointer.start_saving(tmp_dir, final_dir)

    def is_saved(self, wait: bool) -> bool:
        return self.checkpointer.writer.is_saved(wait)

    def saving_progress(self) -> object:
        return self.checkpointer.writer.progress() if self.plan.trains else None

    def load(self, folder: Path) -> None:
        self.checkpointer.load(folder)

    def whole_gradients(self) -> dict[str, np.ndarray]:
        """Returns the last update's gradients, under the names that checkpoints give them. It serves checks only."""
        sharded = self.sharded
        return {
            sharded.model.shards[name].stored_name: sharded.whole(name, sharded.gradient_rows(name)).cpu().numpy()
            for name in sharded.trained
        }

    def _open_files(self, stack: ExitStack) -> ModelFiles:
        return ModelFiles(skeleton_for(self.plan, self.source), self.source.folder, stack)

    def _starting_weights(self) -> AbstractContextManager[None]:
        return self.sharded.model.without_adapters() if self.plan.uses_lora else self.optimizer.reference_weights()
