"""LoRA. Each of Hugging Face's projections has its own adapter, also where Megatron fuses several into one layer.

An adapter's `down` is peft's matrix A, and its `up` is B.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from nemo_rl_lite.models.hf_writer import adapter_name, first_adapter
from nemo_rl_lite.models.score_head import SAVED_SCORE_WEIGHT, SCORE_WEIGHT
from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.megatron.grouped_experts import grouped_product, mark_as_experts
from nemo_rl_lite.worker.megatron.weight_map import ShardSpec, Slice
from nemo_rl_lite.worker.megatron.weights import load_shard

PROJECTION = re.compile(r".*_proj(_[a-z_]+)?\.weight")
MAMBA_OUTPUT = ".mixer.out_proj.weight"
"""peft refuses an adapter here, because Mamba's fused kernel in transformers would not apply it."""


class Adapters:
    """Freezes the model and adds the adapters to it. Their first values depend on the seed and on no layout."""

    def __init__(self, plan: Plan, model: Any, weight_map: Iterable[ShardSpec]) -> None:
        model.requires_grad_(False)
        if model.pre_process:  # recompute passes no gradient into a block whose input needs none
            model.embedding.register_forward_hook(lambda _, __, output: output.requires_grad_(torch.is_grad_enabled()))
        projections_by_layer: dict[str, list[ShardSpec]] = {}
        self.weight_map: list[ShardSpec] = []
        for spec in weight_map:
            if spec.name == SCORE_WEIGHT:  # it is trained whole, as in peft
                model.get_parameter(spec.parameter).requires_grad_()
                self.weight_map.append(replace(spec, name=SAVED_SCORE_WEIGHT))
            elif PROJECTION.fullmatch(spec.name) and not spec.name.endswith(MAMBA_OUTPUT):
                layer_name = spec.parameter.rpartition(".")[0]
                projections_by_layer.setdefault(layer_name, []).append(spec)
        self._adapters: list[_Adapter | _ExpertAdapter] = []
        method = plan.settings.policy.lora.lora_A_init_method
        for layer_name, projections in projections_by_layer.items():
            adapter_class = _ExpertAdapter if projections[0].is_expert else _Adapter
            adapter = adapter_class(plan, model.get_parameter(projections[0].parameter), projections)
            layer = model.get_submodule(layer_name)
            layer.adapter = adapter
            layer.register_forward_hook(adapter.add_to_output)
            self._adapters.append(adapter)
            for index, projection in enumerate(projections):
                down, up = _adapter_specs(projection, index, adapter.lora_dim, f"{layer_name}.adapter")
                load_shard(down, first_adapter(projection.name, down.shape, plan.settings.seed, method), model)
                self.weight_map += [down, up]

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Makes the model the base model for a while."""
        try:
            for adapter in self._adapters:
                adapter.enabled = False
            yield
        finally:
            for adapter in self._adapters:
                adapter.enabled = True


class _Adapter(torch.nn.Module):
    """The adapters of one linear layer's projections.

    The matrix that meets the layer's sharded dimension is sharded like it. Every TP rank holds all of the other.
    """

    projection_mask: Tensor
    """[outputs, projections, 1], with 1 where an output belongs to a projection."""

    def __init__(self, plan: Plan, weight: Tensor, projections: list[ShardSpec]) -> None:
        super().__init__()
        peft = plan.settings.policy.lora
        self.lora_dim = peft.dim
        self.scale = peft.alpha / peft.dim
        self.enabled = True
        self.sequence_parallel = plan.layout.sp
        self.row_parallel = projections[0].dim == 1
        self.replicated = projections[0].replicated
        outputs, inputs = weight.shape
        self.down = torch.nn.Parameter(weight.new_zeros(len(projections) * self.lora_dim, inputs))
        self.up = torch.nn.Parameter(weight.new_zeros(outputs, self.lora_dim))
        sharded = self.down if self.row_parallel else self.up
        for matrix in (self.down, self.up):
            if matrix is sharded and not self.replicated:
                tensor_parallel.set_tensor_model_parallel_attributes(
                    matrix, is_parallel=True, dim=projections[0].dim, stride=1
                )
            else:  # under SP each rank sees only its own tokens, so the gradients are summed
                vars(matrix)["sequence_parallel"] = self.sequence_parallel
        mask = weight.new_zeros(outputs, len(projections), 1)
        if self.row_parallel:
            mask.fill_(1)
        else:
            for index, projection in enumerate(projections):
                for _, start, length in projection.slices:
                    mask[start : start + length, index] = 1
        self.register_buffer("projection_mask", mask, persistent=False)

    def add_to_output(self, _: object, inputs: tuple[Tensor, ...], output: Any) -> Any:
        if not self.enabled:
            return output
        if self.replicated:  # a plain PyTorch layer, which returns no bias
            return output + self(inputs[0])
        return output[0] + self(inputs[0]), output[1]

    def weight_change(self) -> Tensor:
        """Returns what the adapter adds to the weight of a layer that holds one projection."""
        return self.up @ self.down * self.scale

    def forward(self, inputs: Tensor) -> Tensor:
        low_rank = inputs @ self.down.T * self.scale
        if self.replicated:
            return low_rank @ self.up.T
        return self._across_tp(low_rank) @ (self.up[:, None] * self.projection_mask).flatten(1).T

    def _across_tp(self, low_rank: Tensor) -> Tensor:
        """Does the layer's own TP collective, on the adapter's narrow activations."""
        if self.row_parallel and self.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(low_rank)
        if self.row_parallel:
            return tensor_parallel.reduce_from_tensor_model_parallel_region(low_rank)
        if self.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(low_rank)
        return tensor_parallel.copy_to_tensor_model_parallel_region(low_rank)


class _ExpertAdapter(torch.nn.Module):
    """The adapters of a layer's routed experts on this rank. Their projections follow one another in both matrices."""

    def __init__(self, plan: Plan, weight: Tensor, projections: list[ShardSpec]) -> None:
        super().__init__()
        assert plan.model.experts
        peft = plan.settings.policy.lora
        self.lora_dim = peft.dim
        self.scale = peft.alpha / peft.dim
        self.enabled = True
        self.local_experts = plan.model.experts.count // plan.layout.ep
        self.projections_per_expert = len(projections) // self.local_experts
        self.grouped_gemm = plan.kernels.grouped_gemm
        outputs, inputs = projections[0].shape
        self.down = torch.nn.Parameter(weight.new_zeros(len(projections) * self.lora_dim, inputs))
        self.up = torch.nn.Parameter(weight.new_zeros(len(projections) * outputs, self.lora_dim))
        mark_as_experts(plan, self)

    def add_to_output(self, _: object, inputs: tuple[Any, ...], output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        if not self.enabled:
            return output
        tokens, tokens_per_expert = inputs[:2]
        product = partial(grouped_product, tokens_per_expert=tokens_per_expert, grouped_gemm=self.grouped_gemm)
        return output[0] + self(tokens, product), output[1]

    def forward(self, tokens: Tensor, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Returns the output's change. `product` takes tokens, and matrices of [experts, outputs, inputs]."""
        low_rank = product(tokens, self.down.unflatten(0, (self.local_experts, -1))) * self.scale
        up = self.up.view(self.local_experts, self.projections_per_expert, -1, 1, self.lora_dim)
        # Each projection's outputs read only its own part of `low_rank`.
        diagonal = torch.eye(self.projections_per_expert, dtype=up.dtype, device=up.device)[:, None, :, None]
        return product(low_rank, (up * diagonal).flatten(3).flatten(1, 2))


def _adapter_specs(weight: ShardSpec, index: int, lora_dim: int, module: str) -> tuple[ShardSpec, ShardSpec]:
    """Returns the specs of `down` and `up` for a layer's projection number `index`."""
    outputs, inputs = weight.shape
    down = replace(weight, name=adapter_name(weight.name, "A"), shape=(lora_dim, inputs), parameter=f"{module}.down")
    up = replace(weight, name=adapter_name(weight.name, "B"), shape=(outputs, lora_dim), parameter=f"{module}.up")
    stacked_down = [Slice(0, index * lora_dim, lora_dim)]
    if weight.is_expert:
        return replace(down, slices=stacked_down), replace(up, slices=[Slice(0, index * outputs, outputs)])
    if weight.dim == 1:
        return down, replace(up, slices=[Slice(0, 0, outputs)], dim=0, replicated=True)
    return replace(down, slices=stacked_down, replicated=True), up
