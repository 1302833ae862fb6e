"""Loads a model's weights one layer at a time, and shards each with FSDP2 before the next is read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from nemo_rl_lite.models.hf_modules import compat
from nemo_rl_lite.models.hf_modules.files import ModelFiles
from nemo_rl_lite.models.hf_writer import adapted_weight, first_adapter, first_score_weight
from nemo_rl_lite.models.score_head import SCORE_WEIGHT
from nemo_rl_lite.planning.layout import ceil_div
from nemo_rl_lite.worker.dtensor.model import RankModel
from nemo_rl_lite.worker.ops.collectives import all_gather, all_reduce


class ShardedModel:
    """The trainer's model. Between calls, a rank holds only its rows of each parameter of its TP rank."""

    def __init__(self, model: RankModel, files: ModelFiles, group: ProcessGroup) -> None:
        plan = model.plan
        self.plan = plan
        self.model = model
        self.group = group
        self._mesh = DeviceMesh.from_group(group, plan.device)
        self._units: list[Any] = []
        """The modules that FSDP gathers. The last is the root, with all that no layer holds alone."""
        self._load_buffers(files)
        unloaded = dict.fromkeys(model.shards)
        for layer in model.traced.decoder_layers:
            names = [name for name in model.shards if any(at.startswith(f"{layer}.") for at in model.all_names[name])]
            is_shared = not all(at.startswith(f"{layer}.") for name in names for at in model.all_names[name])
            module = model.skeleton.get_submodule(layer)
            if plan.recomputes:
                module.forward = partial(self._recomputed, module.forward)
            if names and not is_shared:
                for name in names:
                    self._load(name, files)
                    del unloaded[name]
                self._shard(module, stays_gathered=plan.keeps_layers_gathered)
                module.register_forward_pre_hook(_give_every_parameter_a_gradient, with_kwargs=True)
        for name in unloaded:
            self._load(name, files)
        self._shard(model.root, stays_gathered=True)  # the head is used after its forward pass
        if plan.uses_lora:
            model.skeleton.get_input_embeddings().register_forward_hook(_requiring_gradient)  # type: ignore[operator]
        self.parameters: dict[str, Any] = {name: model.skeleton.get_parameter(name) for name in model.shards}
        self.trained = [name for name, parameter in self.parameters.items() if parameter.requires_grad]

    def rows(self, name: str) -> Tensor:
        """Returns this rank's rows of a parameter, as a view."""
        return self.parameters[name].detach().to_local()

    def gradient_rows(self, name: str) -> Tensor:
        parameter = self.parameters[name]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        return parameter.grad.to_local()

    def first_row(self, name: str) -> int:
        return self.group.rank() * self._rows_per_rank(name)

    def gathered(self, name: str, rows: Tensor) -> Tensor:
        """Returns this TP rank's part on the device, from every rank's rows. With one rank that need be no copy."""
        rows = rows.to(self.plan.device, non_blocking=True)
        missing = self._rows_per_rank(name) - len(rows)
        if missing:
            rows = torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])])
        return all_gather(rows, self.group)[: self.model.shards[name].shape[0]]

    def whole(self, name: str, rows: Tensor) -> Tensor:
        """Returns the whole tensor, on every rank."""
        shard = self.model.shards[name]
        whole = rows.new_zeros(shard.whole_shape, device=self.plan.device)
        for offset, piece in shard.pieces(self.gathered(name, rows)):
            whole.narrow(shard.dim, offset[shard.dim], piece.shape[shard.dim]).copy_(piece)
        return all_reduce(whole, self.model.tp.group) if shard.is_split else whole

    def drop_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def sum_partial_gradients(self) -> None:
        names = [name for name in self.trained if name in self.model.summed_over_tp]
        if not names:
            return
        gradients = [self.gradient_rows(name) for name in names]
        flat = torch.cat([gradient.flatten() for gradient in gradients]).to(self.plan.device)
        sums = all_reduce(flat, self.model.tp.group).split([gradient.numel() for gradient in gradients])
        for gradient, total in zip(gradients, sums, strict=True):
            gradient.copy_(total.view_as(gradient))

    def start_microbatch(self, is_last: bool) -> None:
        if self.plan.keeps_layers_gathered:
            self._units[-1].set_requires_gradient_sync(is_last)
            self._units[-1].set_reshard_after_backward(is_last)

    @contextmanager
    def passes(self) -> Iterator[None]:
        """Holds forward passes. FSDP would keep what they gathered, which a later change of weights would miss."""
        try:
            yield
        finally:
            for unit in self._units:
                unit.reshard()

    def _rows_per_rank(self, name: str) -> int:
        return ceil_div(self.model.shards[name].shape[0], self.group.size())

    def _load(self, name: str, files: ModelFiles) -> None:
        plan = self.plan
        shard = self.model.shards[name]
        is_trained = plan.trains and self.model.is_adapter(name) == plan.uses_lora
        if name == SCORE_WEIGHT and plan.has_new_score_head:
            whole = first_score_weight(shard.whole_shape[1], plan.settings.seed)
        elif name == SCORE_WEIGHT or not self.model.is_adapter(name):
            whole = files.read(name)
        elif name.endswith("lora_A"):
            method = plan.settings.policy.lora.lora_A_init_method
            whole = first_adapter(str(adapted_weight(shard.stored_name)), shard.whole_shape, plan.settings.seed, method)
        else:
            whole = torch.zeros(shard.whole_shape)
        dtype = torch.float32 if is_trained else getattr(torch, plan.precision)
        self.model.set(name, nn.Parameter(shard.cut_from(whole, dtype, plan.device), requires_grad=is_trained))

    def _load_buffers(self, files: ModelFiles) -> None:
        skeleton = self.model.skeleton
        for name in self.model.buffers:
            built = skeleton.get_buffer(name)
            dtype = (
                torch.float32 if built.is_floating_point() and compat.stays_in_float32(skeleton, name) else built.dtype
            )
            self.model.set(name, files.read(name)[...].to(self.plan.device, dtype, copy=True))

    def _shard(self, module: nn.Module, stays_gathered: bool) -> None:
        plan = self.plan
        precision = MixedPrecisionPolicy(getattr(torch, plan.precision), torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=plan.device == "cuda") if plan.offloads else OffloadPolicy()
        unit = fully_shard(
            module,
            mesh=self._mesh,
            reshard_after_forward=not stays_gathered,
            mp_policy=precision,
            offload_policy=offload,
        )
        # The loss is already divided by its global count, so the ranks' gradients are summed.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        self._units.append(unit)

    def _recomputed(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        root = self.model.root
        calls_before = root.calls

        def run(*args: Any, **kwargs: Any) -> Any:
            root.calls = calls_before
            return forward(*args, **kwargs)

        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


def _give_every_parameter_a_gradient(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """FSDP reduces only the gradients that exist, so ranks and microbatches would disagree over an idle expert."""

    def fill(_: Tensor) -> None:
        for parameter in parameters:
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    inputs = [value for value in (*args, *kwargs.values()) if torch.is_tensor(value) and value.requires_grad]
    if inputs and torch.is_grad_enabled():
        parameters = list(layer.parameters())
        inputs[0].register_hook(fill)  # which runs just before FSDP's reduction


def _requiring_gradient(_: nn.Module, __: object, output: Tensor) -> Tensor:
    """FSDP learns that a layer's backward pass is over from the gradient of its input."""
    return output.detach().requires_grad_().clone() if torch.is_grad_enabled() else output
