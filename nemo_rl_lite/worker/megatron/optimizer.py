"""Megatron's DDP buffers and distributed AdamW, and the turns that they take in memory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from nemo_rl_lite.planning.plan import Plan

MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """Takes its float32 master weights from the model, which must hold the real ones by now."""

    def __init__(self, plan: Plan, model: Any) -> None:
        policy = plan.settings.policy
        adam, overlap = policy.megatron_cfg.optimizer, policy.megatron_cfg.distributed_data_parallel_config
        self.max_norm, self.gathers_late = policy.max_grad_norm, overlap.overlap_param_gather
        buffers = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True, **overlap.model_dump()
        )
        self.ddp = DistributedDataParallel(model.config, buffers, model)
        # The loss is already divided by its global count, so Megatron must not divide by its own.
        model.config.finalize_model_grads_func = lambda chunks, _, **rest: finalize_model_grads(chunks, None, **rest)
        model.config.no_sync_func = self.ddp.no_sync
        config = OptimizerConfig(
            **adam.model_dump(),
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
            overlap_param_gather=self.gathers_late,
        )
        self.megatron = get_megatron_optimizer(config, [self.ddp])
        self.is_stepping = False
        # Experts have an optimizer of their own, which is empty on a stage without any.
        self._parts = [part for part in self.megatron.chained_optimizers if not part.is_stub_optimizer]
        for group in self._groups():
            group["weight_decay"] = adam.weight_decay * group["wd_mult"]
            if "fused" in group:  # PyTorch's AdamW; Transformer Engine's is always fused
                group["fused"] = True
        for part in self._parts:
            for shard in part.get_parameters():  # made now, so that a checkpoint has somewhere to load to
                part.optimizer.state[shard] = {name: torch.zeros_like(shard) for name in MOMENTS}
        self._count_from(0)
        self._holds_gradients = True
        self._reference: list[Tensor] = []
        if plan.keeps_reference and not plan.uses_lora:
            pinned = plan.device == "cuda"
            self._reference = [torch.empty_like(s, device="cpu", pin_memory=pinned).copy_(s) for s in self._shards()]

    def zero_gradients(self) -> None:
        self.ddp.restore_grad_buffers(synchronize=False)
        self.ddp.zero_grad_buffer()
        self.megatron.zero_grad()
        self._holds_gradients = True

    def free_gradients(self) -> None:
        if self._holds_gradients:
            self.megatron.zero_grad()
            self.ddp.offload_grad_buffers()
        self._holds_gradients = False

    @torch.no_grad()
    def step(self, learning_rate: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, no rank changes anything."""
        self.megatron.prepare_grads()
        norm = float(self.megatron.get_grad_norm())
        if math.isfinite(norm):
            shards = [shard.grad for group in self._groups() for shard in group["params"]]  # a rank may have none
            if shards and self.max_norm and (scale := self.max_norm / (norm + 1e-6)) < 1:
                torch._foreach_mul_(shards, scale)
            for group in self._groups():
                group["lr"] = learning_rate
            self.is_stepping = True
            self.megatron.step_with_ready_grads()
            self.is_stepping = False
            self.updates += 1
        return norm

    def finish_param_gather(self) -> None:
        """With an overlapped gather, a rank holds stale weights after a step, outside its own shard."""
        if self.gathers_late:
            self.ddp.start_param_sync(force_sync=True)

    def shard_of(self, parameter: Tensor) -> tuple[int, dict[str, Tensor]]:
        """Where this rank's run of the flattened parameter starts, and its master weights and moments, if any."""
        for part in self._parts:
            if parameter in part.model_param_gbuf_map:
                group, index = part.model_param_group_index_map[parameter]
                shard = part.optimizer.param_groups[group]["params"][index]
                moments = {name: part.optimizer.state[shard][name] for name in MOMENTS}
                return part._get_model_param_range_map(parameter)["param"].start, {"weights": shard.detach(), **moments}
        return 0, {}

    def restored(self, updates: int) -> None:
        """Comes after the shards have been written to."""
        self._count_from(updates)
        for part in self._parts:
            part._copy_main_params_to_model_params()
        self.ddp.start_param_sync(force_sync=True)

    @contextmanager
    def reference_weights(self) -> Iterator[None]:
        """Swaps the starting weights in. Each rank keeps only its own shard of them, in host memory."""
        assert self._reference, "The plan keeps no reference model."
        self.finish_param_gather()
        current = [shard.clone() for shard in self._shards()]
        self._install(self._reference)
        try:
            yield
        finally:
            self._install(current)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for part in self._parts for group in part.param_groups]

    def _count_from(self, updates: int) -> None:
        self.updates = updates
        for part in self._parts:
            for group in part.optimizer.param_groups:
                if "fused" not in group:
                    group["step"] = updates
                    continue
                for shard in group["params"]:
                    part.optimizer.state[shard]["step"] = torch.full((), float(updates), device=shard.device)

    def _install(self, sources: list[Tensor]) -> None:
        for shard, source in zip(self._shards(), sources, strict=True):
            shard.copy_(source, non_blocking=True)
        self.ddp.start_param_sync(force_sync=True)

    def _shards(self) -> Iterator[Tensor]:
        for buffer in self.ddp.buffers + self.ddp.expert_parallel_buffers:
            group = buffer.data_parallel_group
            yield from (bucket.param_data.chunk(group.size())[group.rank()] for bucket in buffer.buckets)
