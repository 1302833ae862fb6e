"""Experts in a decode step. A pair is a row and one of its chosen experts, numbered `row * top_k + choice`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from nemo_rl_lite.worker.ops.matmul import product


@dataclass(frozen=True)
class ExpertMatrices:
    """One matrix of [outputs, inputs] for each of a rank's experts, wherever each lies."""

    each: Sequence[Tensor] | Tensor
    offsets: Tensor | None
    """How many elements each lies from the first. None if they are one tensor."""

    @classmethod
    def stacked(cls, matrices: Tensor) -> "ExpertMatrices":
        return cls(matrices.contiguous(), None)

    @classmethod
    def apart(cls, matrices: Sequence[Tensor]) -> "ExpertMatrices":
        distances = [matrix.data_ptr() - matrices[0].data_ptr() for matrix in matrices]
        assert all(distance % 16 == 0 for distance in distances), "The kernel reads whole vectors."
        offsets = torch.tensor(distances, device=matrices[0].device) // matrices[0].element_size()
        return cls(matrices, offsets)


class Pairs(Protocol):
    """Those of real rows whose expert is on this rank. What a result holds for the others is undefined."""

    def product(self, inputs: Tensor, matrices: ExpertMatrices, biases: Tensor | None = None) -> Tensor:
        """For each pair, its expert's matrix times its input. `inputs` has one for each row, or for each pair."""

    def combine(self, outputs: Tensor, weights: Tensor) -> Tensor:
        """For each row, the weighted sum of its pairs' outputs."""


class LoopedPairs:
    """One expert at a time, in plain PyTorch."""

    def __init__(self, chosen: Tensor, live: Tensor, first: int, count: int) -> None:
        self.rows, self.top_k = chosen.shape
        local = (chosen - first).masked_fill(live[:, None] == 0, -1).flatten()
        self.of_experts = [(local == expert).nonzero()[:, 0] for expert in range(count)]

    def product(self, inputs: Tensor, matrices: ExpertMatrices, biases: Tensor | None = None) -> Tensor:
        out = inputs.new_zeros(self.rows * self.top_k, len(matrices.each[0]))
        pairs_of_input = len(out) // len(inputs)
        for expert, pairs in enumerate(self.of_experts):
            if len(pairs):
                result = product(inputs[pairs // pairs_of_input], matrices.each[expert].T)
                out[pairs] = result if biases is None else result + biases[expert]
        return out

    def combine(self, outputs: Tensor, weights: Tensor) -> Tensor:
        return (outputs.unflatten(0, weights.shape) * weights[..., None]).sum(1).to(outputs.dtype)
