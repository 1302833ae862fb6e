"""The `TrainBackend` on Megatron-core."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
import torch
from megatron.core import parallel_state

from nemo_rl_lite.models import hub
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.protocol.losses import Loss
from nemo_rl_lite.protocol.types import SamplingParams
from nemo_rl_lite.worker.backends import Microbatches, TrainBackend, WeightPiece
from nemo_rl_lite.worker.generation.sampler import Sampler
from nemo_rl_lite.worker.megatron import distributed, exporter, weights
from nemo_rl_lite.worker.megatron.checkpoint_io import Checkpointer
from nemo_rl_lite.worker.megatron.lora import Adapters
from nemo_rl_lite.worker.megatron.model import build_model
from nemo_rl_lite.worker.megatron.optimizer import Optimizer
from nemo_rl_lite.worker.megatron.stage import MegatronStage
from nemo_rl_lite.worker.megatron.trainer import Trainer
from nemo_rl_lite.worker.megatron.weight_map import local_weight_map
from nemo_rl_lite.worker.objective import ReadHead
from nemo_rl_lite.worker.ops.collectives import all_reduce
from nemo_rl_lite.worker.ops.rope import Rope


class MegatronBackend(TrainBackend):
    """One rank's shard of the model and, if the plan trains, its optimizer and checkpoints."""

    def __init__(self, plan: Plan, rank: int, rendezvous: str, model_folder: Path) -> None:
        self.plan = plan
        distributed.join(plan, rank, rendezvous)
        model_folder = hub.on_this_node(plan.model_name, model_folder)
        self.model_folder = model_folder
        self.model = build_model(plan)
        self.rope = Rope(plan, model_folder)
        self.weight_map = local_weight_map(plan)
        weights.load_weights(plan, self.model, self.weight_map, model_folder)
        self.adapters = Adapters(plan, self.model, self.weight_map) if plan.uses_lora else None
        self.trained_weight_map = self.adapters.weight_map if self.adapters else self.weight_map
        if plan.trains:
            self.optimizer = Optimizer(plan, self.model)
            self.checkpointer = Checkpointer(self.model, self.optimizer, self.trained_weight_map)
        self.trainer = Trainer(plan, self.optimizer.ddp if plan.trains else self.model, self.rope)

    def build_sampler(self) -> Sampler:
        return Sampler(self.plan, MegatronStage(self.model), self.rope)

    def prepare_for_sampling(self) -> None:
        if self.plan.trains:
            self.optimizer.finish_param_gather()
            if self.plan.frees_gradients:
                self.optimizer.free_gradients()

    def forward[Result](
        self, batches: Sequence[Microbatches], sampling: SamplingParams, reference: bool, read: ReadHead[Result]
    ) -> list[list[Result]] | None:
        if self.plan.trains:
            self.optimizer.finish_param_gather()
        with self._starting_weights() if reference else nullcontext():
            results = [self.trainer.forward(microbatches, sampling, read) for microbatches in batches]
        return results if parallel_state.is_pipeline_last_stage() else None

    def forward_backward(
        self, microbatches: Microbatches, sampling: SamplingParams, loss: Loss, denominator: float
    ) -> tuple[dict[str, float], float]:
        self.optimizer.zero_gradients()
        return self.trainer.backward(microbatches, sampling, loss, denominator)

    def optimizer_step(self, learning_rate: float) -> float:
        return self.optimizer.step(learning_rate)

    def trained_pieces(self) -> list[WeightPiece]:
        if self.plan.trains:
            self.optimizer.finish_param_gather()
        return [piece for spec in self.trained_weight_map for piece in weights.pieces_of(spec, self.model)]

    def export_weights(self, folder: Path, base_model: str) -> None:
        self.optimizer.finish_param_gather()
        adapters = self.adapters.weight_map if self.adapters else []
        exporter.export(self.plan, self.model, self.weight_map, adapters, base_model, self.model_folder, folder)

    def start_saving(self, tmp_dir: Path, final_dir: Path) -> None:
        self.checkpointer.start_saving(tmp_dir, final_dir)

    def is_saved(self, wait: bool) -> bool:
        return self.checkpointer.writer.is_saved(wait)

    def saving_progress(self) -> object:
        return self.checkpointer.writer.progress() if self.plan.trains else None

    def load(self, folder: Path) -> None:
        self.checkpointer.load(folder)

    def whole_gradients(self) -> dict[str, np.ndarray]:
        """Returns the last update's gradients on the first rank, under Hugging Face's names. It serves checks only."""
        specs = [spec for spec in self.trained_weight_map if self.model.get_parameter(spec.parameter).requires_grad]
        dense_group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        expert_group = parallel_state.get_expert_data_parallel_group()
        gradients = {}
        for spec in specs:
            if spec.parameter in gradients:
                continue
            parameter = self.model.get_parameter(spec.parameter)
            start, shards = self.optimizer.shard_of(parameter)
            owned = slice(start, start + len(shards.get("weights", ())))  # only there is the sum complete
            gradient = torch.zeros_like(parameter.main_grad)
            gradient.view(-1)[owned] = parameter.main_grad.flatten()[owned]
            gradients[spec.parameter] = all_reduce(gradient, expert_group if spec.is_expert else dense_group)
        return {name: tensor.cpu().numpy() for name, tensor in weights.whole_tensors(specs, gradients.__getitem__)}

    def _starting_weights(self) -> AbstractContextManager[None]:
        return self.adapters.disabled() if self.adapters else self.optimizer.reference_weights()
