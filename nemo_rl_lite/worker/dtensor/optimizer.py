"""AdamW on each rank's rows of the float32 master weights, and the reference model."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl_lite.worker.checkpoint_files import MOMENTS
from nemo_rl_lite.worker.dtensor.fsdp import ShardedModel
from nemo_rl_lite.worker.ops import adamw
from nemo_rl_lite.worker.ops.norm import sum_of_squares
from nemo_rl_lite.worker.ops.torch_compat import scale_all_


class Optimizer:
    """With CPU offload, all that it holds and does is on the host."""

    def __init__(self, sharded: ShardedModel) -> None:
        plan = sharded.plan
        self.plan = plan
        self.sharded = sharded
        self.updates = 0
        self.is_stepping = False
        self.moments = {
            kind: {name: torch.zeros_like(sharded.rows(name)) for name in sharded.trained} for kind in MOMENTS
        }
        self._reference: list[Tensor] = []
        if plan.keeps_reference and not plan.uses_lora:
            dtype = getattr(torch, plan.precision)
            for rows in map(sharded.rows, sharded.trained):
                self._reference.append(
                    torch.empty(rows.shape, dtype=dtype, pin_memory=plan.device == "cuda").copy_(rows)
                )

    @torch.no_grad()
    def step(self, learning_rate: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, no rank changes anything."""
        policy = self.plan.settings.policy
        names = [name for name in self.sharded.trained if self.sharded.rows(name).numel()]
        gradients = {name: self.sharded.gradient_rows(name) for name in names}
        norm = self._norm(gradients)
        if not math.isfinite(norm):
            return norm
        if policy.max_grad_norm and policy.max_grad_norm < norm + 1e-6 and names:
            scale_all_(list(gradients.values()), policy.max_grad_norm / (norm + 1e-6))
        decayed = {name for name in names if gradients[name].ndim > 1 and not name.endswith("bias")}
        if policy.optimizer.decay_norms_and_biases:
            decayed = set(names)
        self.is_stepping = True
        for is_decayed in (True, False):
            group = {name: gradient for name, gradient in gradients.items() if (name in decayed) == is_decayed}
            self._update(group, learning_rate, policy.optimizer.weight_decay if is_decayed else 0.0)
        self.is_stepping = False
        self.updates += 1
        return norm

    @contextmanager
    def reference_weights(self) -> Iterator[None]:
        """Swaps the starting weights in. Each rank keeps only its own rows of them, in host memory."""
        assert self._reference, "The plan keeps no reference model."
        self.sharded.drop_gradients()  # which makes room for the copy
        current = [self.sharded.rows(name).clone() for name in self.sharded.trained]
        self._set_weights(self._reference)
        try:
            yield
        finally:
            self._set_weights(current)

    def _set_weights(self, sources: list[Tensor]) -> None:
        if self.plan.offloads and self.plan.device == "cuda":
            torch.cuda.synchronize()  # a copy to the device may still be reading them
        for name, source in zip(self.sharded.trained, sources, strict=True):
            self.sharded.rows(name).copy_(source, non_blocking=True)

    def _norm(self, gradients: dict[str, Tensor]) -> float:
        model = self.sharded.model
        counted = [
            rows for name, rows in gradients.items() if model.shards[name].is_split or model.tp.group.rank() == 0
        ]
        if counted and counted[0].is_cuda:
            squares = torch.nn.utils.get_total_norm(counted).double().square()
        else:
            squares = torch.tensor(sum_of_squares(counted), dtype=torch.float64, device=self.plan.device)
        dist.all_reduce(squares)
        return float(squares.sqrt())

    def _update(self, gradients: dict[str, Tensor], learning_rate: float, weight_decay: float) -> None:
        adam = self.plan.settings.policy.optimizer
        weights = [self.sharded.rows(name) for name in gradients]
        means, squares = ([self.moments[kind][name] for name in gradients] for kind in MOMENTS)
        adamw.update(weights, list(gradients.values()), means, squares, self.updates, adam, learning_rate, weight_decay)
