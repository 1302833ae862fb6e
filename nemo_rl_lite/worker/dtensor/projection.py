"""The forward pass of a model's linear layers, with TP and LoRA."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from nemo_rl_lite.models.hf_modules.tp_plan import COLUMNS, GATHERED_COLUMNS, ROWS, ROWS_OF_WHOLE_INPUT
from nemo_rl_lite.worker.dtensor.tensor_parallel import TensorParallel
from nemo_rl_lite.worker.ops.matmul import linear

_WITH_WHOLE_ACTIVATIONS = {COLUMNS: GATHERED_COLUMNS, ROWS: ROWS_OF_WHOLE_INPUT}


@dataclass(eq=False)
class Projection:
    """Takes the place of a linear layer's `forward`. An adapter's matrices are its parameters `lora_A` and `lora_B`."""

    module: Any
    tp: TensorParallel
    style: str = ""
    adapter_scale: float = 0.0
    """0 without an adapter, and while the reference model runs."""

    def __call__(self, inputs: Tensor) -> Tensor:
        module = self.module
        style = self.style
        if self.tp.keeps_activations_whole:
            style = _WITH_WHOLE_ACTIVATIONS.get(style, style)
        is_partial_sum = style in (ROWS, ROWS_OF_WHOLE_INPUT)
        if style in (COLUMNS, GATHERED_COLUMNS):
            inputs = self.tp.enter(inputs)
        elif style == ROWS_OF_WHOLE_INPUT:
            inputs = self.tp.split(inputs, -1)

        weight = module.weight.T if isinstance(module, Conv1D) else module.weight
        # FSDP gathers every weight in one dtype, also that of a router which the model builds and feeds in float32.
        output = linear(inputs, weight.to(inputs.dtype), None if is_partial_sum else module.bias)
        if self.adapter_scale:
            output = output + linear(linear(inputs, module.lora_A) * self.adapter_scale, module.lora_B)

        if is_partial_sum:
            output = self.tp.sum(output)
            return output if module.bias is None else output + module.bias
        return self.tp.gather(output, -1) if style == GATHERED_COLUMNS else output
