"""A Megatron model as the sampler's `ModelStage`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatron.core import parallel_state
from torch import Tensor

from nemo_rl_lite.worker.generation.stage import ParallelGroups
from nemo_rl_lite.worker.megatron import compat
from nemo_rl_lite.worker.megatron.model import run_stage
from nemo_rl_lite.worker.ops.attention_context import AttentionContext
from nemo_rl_lite.worker.ops.collectives import all_gather
from nemo_rl_lite.worker.ops.head import OutputLayer


class MegatronStage:
    """Runs the trainer's own model, without its DDP wrapper, for the sampler."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.groups = ParallelGroups(
            tp=parallel_state.get_tensor_model_parallel_group(),
            pp=parallel_state.get_pipeline_model_parallel_group(),
            ep=parallel_state.get_expert_model_parallel_group(),
            stage=parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True),
        )

    def forward(
        self, tokens: Tensor, context: AttentionContext, received: Tensor | None
    ) -> tuple[Tensor, OutputLayer | None]:
        if received is not None:
            self.model.set_input_tensor(received)
        output = run_stage(self.model, tokens, context)
        if not self.model.post_process:
            return output, None
        hidden, head_weight = output
        if self.model.config.sequence_parallel:
            hidden = all_gather(hidden, self.groups.tp)
        return hidden, OutputLayer(head_weight)

    @contextmanager
    def inference_mode(self) -> Iterator[None]:
        config = self.model.decoder.config
        training_fp8 = config.fp8
        config.fp8 = None  # FP8 needs padded batches, and its scales would differ from the trainer's
        self.model.eval()
        try:
            yield
        finally:
            config.fp8 = training_fp8

    def scratch_buffers(self) -> list[Tensor]:
        return compat.global_buffers()

    def release_weights(self) -> bool:
        return False
