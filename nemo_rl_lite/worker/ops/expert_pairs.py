"""Experts in a decode step. A pair is a token and one of its chosen experts, numbered `token * top_k + choice`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from nemo_rl_lite.worker.ops.matmul import product


@dataclass(frozen=True)
class ExpertMatrices:
    """One matrix of [outputs, inputs] for each of a rank's experts, wherever each lies."""

    by_expert: Sequence[Tensor] | Tensor
    offsets: Tensor | None
    """How many elements each matrix lies from the first. None if they are one tensor."""

    @classmethod
    def stacked(cls, matrices: Tensor) -> "ExpertMatrices":
        return cls(matrices.contiguous(), None)

    @classmethod
    def separate(cls, matrices: Sequence[Tensor]) -> "ExpertMatrices":
        distances = [matrix.data_ptr() - matrices[0].data_ptr() for matrix in matrices]
        assert all(distance % 16 == 0 for distance in distances), "The kernel reads whole vectors."
        offsets = torch.tensor(distances, device=matrices[0].device) // matrices[0].element_size()
        return cls(matrices, offsets)


class Pairs(Protocol):
    """The pairs of real tokens whose expert is on this rank. What a result holds for other pairs is undefined."""

    def product(self, inputs: Tensor, matrices: ExpertMatrices, biases: Tensor | None = None) -> Tensor:
        """Returns each pair's input times its expert's matrix. `inputs` has one for each token, or for each pair."""

    def combine(self, outputs: Tensor, weights: Tensor) -> Tensor:
        """Returns each token's weighted sum of its pairs' outputs."""


class LoopedPairs:
    """`Pairs` in plain PyTorch, one expert at a time."""

    def __init__(self, chosen: Tensor, live: Tensor, first_expert: int, local_experts: int) -> None:
        self.pair_count = chosen.numel()
        local_choice = (chosen - first_expert).masked_fill(live[:, None] == 0, -1).flatten()
        self.pairs_by_expert = [(local_choice == expert).nonzero()[:, 0] for expert in range(local_experts)]

    def product(self, inputs: Tensor, matrices: ExpertMatrices, biases: Tensor | None = None) -> Tensor:
        out = inputs.new_zeros(self.pair_count, len(matrices.by_expert[0]))
        pairs_per_input = len(out) // len(inputs)
        for expert, pairs in enumerate(self.pairs_by_expert):
            if len(pairs):
                result = product(inputs[pairs // pairs_per_input], matrices.by_expert[expert].T)
                out[pairs] = result if biases is None else result + biases[expert]
        return out

    def combine(self, outputs: Tensor, weights: Tensor) -> Tensor:
        return (outputs.unflatten(0, weights.shape) * weights[..., None]).sum(1).to(outputs.dtype)
