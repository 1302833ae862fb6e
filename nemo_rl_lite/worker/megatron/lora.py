"""LoRA. Each of Hugging Face's projections has its own adapter, also where Megatron fuses several into one layer."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel as tp
from torch import Tensor

from nemo_rl_lite.models.hf_writer import adapter_name
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron.grouped_experts import grouped_product, mark_as_experts
from nemo_rl_lite.worker.megatron.weight_map import ShardSpec
from nemo_rl_lite.worker.megatron.weights import place

PROJECTIONS = ("_proj.weight", "_proj_with_mqa.weight")


class Adapters:
    """Freezes the model and adds the adapters to it. Their first values depend on the seed and on no layout."""

    def __init__(self, plan: Plan, model: Any, weights: Iterable[ShardSpec]) -> None:
        model.requires_grad_(False)
        if model.pre_process:  # recompute passes no gradient into a block whose input needs none
            model.embedding.register_forward_hook(lambda _, __, output: output.requires_grad_(torch.is_grad_enabled()))
        layers: dict[str, list[ShardSpec]] = {}
        for mapped in weights:
            if mapped.name.endswith(PROJECTIONS):
                layers.setdefault(mapped.parameter.rpartition(".")[0], []).append(mapped)
        self.mapping: list[ShardSpec] = []
        self._adapters: list[_Adapter | _ExpertAdapter] = []
        for name, parts in layers.items():
            layer = model.get_submodule(name)
            kind = _ExpertAdapter if parts[0].of_expert else _Adapter
            layer.adapter = adapter = kind(plan, model.get_parameter(parts[0].parameter), parts)
            layer.register_forward_hook(adapter.add_to_output)
            self._adapters.append(adapter)
            for index, part in enumerate(parts):
                down, up = _mapped(part, index, adapter.rank, f"{name}.adapter")
                seeded = torch.Generator().manual_seed(zlib.crc32(f"{plan.settings.seed} {part.name}".encode()))
                bound = down.shape[1] ** -0.5  # as peft's
                place(down, torch.empty(down.shape).uniform_(-bound, bound, generator=seeded), model)
                self.mapping += [down, up]

    @contextmanager
    def off(self) -> Iterator[None]:
        try:
            for adapter in self._adapters:
                adapter.is_on = False
            yield
        finally:
            for adapter in self._adapters:
                adapter.is_on = True


class _Adapter(torch.nn.Module):
    """The side that meets the layer's sharded dimension is sharded like it. Every TP rank holds all of the other."""

    rows_of_part: Tensor

    def __init__(self, plan: Plan, weight: Tensor, parts: list[ShardSpec]) -> None:
        super().__init__()
        settings = plan.settings.policy.megatron_cfg.peft
        self.rank, self.is_on, self.sp, self.sums_ranks = settings.dim, True, plan.layout.sp, parts[0].dim == 1
        self.down = torch.nn.Parameter(weight.new_zeros(len(parts) * self.rank, weight.shape[1]))
        self.up = torch.nn.Parameter(weight.new_zeros(len(weight), self.rank))
        self.replicated = parts[0].replicated
        for side in (self.down, self.up):
            if not self.replicated and side is (self.down if self.sums_ranks else self.up):
                tp.set_tensor_model_parallel_attributes(side, True, parts[0].dim, 1)
            else:  # each rank sees only its own tokens, so the gradients are summed
                vars(side)["sequence_parallel"] = self.sp
        rows = weight.new_full((len(weight), len(parts), 1), self.sums_ranks)
        for index, part in enumerate([] if self.sums_ranks else parts):
            for _, start, length in part.runs:
                rows[start : start + length, index] = 1
        self.register_buffer("rows_of_part", rows, persistent=False)
        self.scale = settings.alpha / settings.dim

    def add_to_output(self, _: object, inputs: tuple[Tensor, ...], output: Any) -> Any:
        if not self.is_on:
            return output
        if self.replicated:  # a plain PyTorch layer, which returns no bias
            return output + self(inputs[0])
        return output[0] + self(inputs[0]), output[1]

    def weight_change(self) -> Tensor:
        """For a layer that holds one projection."""
        return self.up @ self.down * self.scale

    def forward(self, inputs: Tensor) -> Tensor:
        narrow = inputs @ self.down.T * self.scale
        if self.replicated:
            return narrow @ self.up.T
        if self.sums_ranks:
            join = (
                tp.reduce_scatter_to_sequence_parallel_region
                if self.sp
                else tp.reduce_from_tensor_model_parallel_region
            )
        else:
            join = tp.gather_from_sequence_parallel_region if self.sp else tp.copy_to_tensor_model_parallel_region
        return join(narrow) @ (self.up[:, None] * self.rows_of_part).flatten(1).T


class _ExpertAdapter(torch.nn.Module):
    """For a layer's routed experts on this rank, whose projections follow one another in both sides' rows."""

    def __init__(self, plan: Plan, weight: Tensor, parts: list[ShardSpec]) -> None:
        super().__init__()
        assert plan.model.experts
        settings, (outputs, inputs) = plan.settings.policy.megatron_cfg.peft, parts[0].shape
        self.rank, self.scale, self.is_on = settings.dim, settings.alpha / settings.dim, True
        self.count, self.grouped = plan.model.experts.count // plan.layout.ep, plan.kernels.grouped_gemm
        self.down = torch.nn.Parameter(weight.new_zeros(len(parts) * self.rank, inputs))
        self.up = torch.nn.Parameter(weight.new_zeros(len(parts) * outputs, self.rank))
        self.projections = len(parts) // self.count
        mark_as_experts(plan, self)

    def add_to_output(self, _: object, inputs: tuple[Any, ...], output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        if not self.is_on:
            return output
        tokens, counts = inputs[:2]
        return output[0] + self(tokens, partial(grouped_product, counts=counts, grouped=self.grouped)), output[1]

    def forward(self, tokens: Tensor, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """`product` multiplies each token by its expert's matrix, of [experts, outputs, inputs]."""
        narrow = product(tokens, self.down.unflatten(0, (self.count, -1))) * self.scale
        up = self.up.view(self.count, self.projections, -1, 1, self.rank)
        # Each projection's outputs read only its own part of `narrow`.
        own = torch.eye(self.projections, dtype=up.dtype, device=up.device)[:, None, :, None]
        return product(narrow, (up * own).flatten(3).flatten(1, 2))


def _mapped(weight: ShardSpec, index: int, rank: int, module: str) -> tuple[ShardSpec, ShardSpec]:
    rows, columns = weight.shape
    down = replace(weight, name=adapter_name(weight.name, "A"), shape=(rank, columns), parameter=f"{module}.down")
    up = replace(weight, name=adapter_name(weight.name, "B"), shape=(rows, rank), parameter=f"{module}.up")
    if weight.of_expert:
        return replace(down, runs=[(0, index * rank, rank)]), replace(up, runs=[(0, index * rows, rows)])
    if weight.dim == 1:
        return down, replace(up, runs=[(0, 0, rows)], dim=0, replicated=True)
    return replace(down, runs=[(0, index * rank, rank)], replicated=True), up
