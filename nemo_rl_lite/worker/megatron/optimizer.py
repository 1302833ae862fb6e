"""Megatron's DDP buffers and distributed AdamW, whose gradients can be freed while sampling."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.checkpoint_files import MOMENTS
from nemo_rl_lite.worker.megatron import compat
from nemo_rl_lite.worker.ops.adamw import host_zeros_like, update_in_pieces
from nemo_rl_lite.worker.ops.collectives import local_shard
from nemo_rl_lite.worker.ops.torch_compat import scale_all_


class Optimizer:
    """DDP and AdamW for a model. The float32 master weights are copied from it, so it must hold the real ones."""

    def __init__(self, plan: Plan, model: Any) -> None:
        policy = plan.settings.policy
        adam = policy.optimizer
        overlap = policy.megatron_cfg.distributed_data_parallel_config
        self._adam = adam
        self._is_on_gpu = plan.device == "cuda"
        self.max_norm = policy.max_grad_norm
        self.overlaps_param_gather = overlap.overlap_param_gather
        ddp_config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True, **overlap.model_dump()
        )
        self.ddp = DistributedDataParallel(model.config, ddp_config, model)
        # The loss is already divided by its global count, so Megatron must not divide by its own.
        model.config.finalize_model_grads_func = lambda chunks, _, **rest: finalize_model_grads(chunks, None, **rest)
        model.config.no_sync_func = self.ddp.no_sync
        config = OptimizerConfig(
            **adam.model_dump(exclude={"decay_norms_and_biases", "optimizer_cpu_offload"}),
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
            overlap_param_gather=self.overlaps_param_gather,
        )
        self.megatron = get_megatron_optimizer(config, [self.ddp])
        self.is_stepping = False
        # Experts have an optimizer of their own, which is empty on a stage without any.
        self._chained = [chained for chained in self.megatron.chained_optimizers if not chained.is_stub_optimizer]
        for group in self._param_groups():
            group["weight_decay"] = adam.weight_decay * (1 if adam.decay_norms_and_biases else group["wd_mult"])
            if "fused" in group:  # PyTorch's AdamW; Transformer Engine's is always fused
                group["fused"] = True
        zeros_like = host_zeros_like if adam.optimizer_cpu_offload else torch.zeros_like
        for chained in self._chained:
            for shard in chained.get_parameters():  # made now, so that a checkpoint has somewhere to load to
                chained.optimizer.state[shard] = {name: zeros_like(shard) for name in MOMENTS}
        self._set_step_count(0)
        self._holds_gradients = True
        self._reference: list[Tensor] = []
        if plan.keeps_reference and not plan.uses_lora:
            for shard in self._param_shards():
                self._reference.append(torch.empty_like(shard, device="cpu", pin_memory=self._is_on_gpu).copy_(shard))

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
            self._clip_gradients(norm)
            for group in self._param_groups():
                group["lr"] = learning_rate
            self.is_stepping = True
            if self._adam.optimizer_cpu_offload:
                self._step_with_host_moments(learning_rate)
            else:
                self.megatron.step_with_ready_grads()
            self.is_stepping = False
            self.updates += 1
        return norm

    def finish_param_gather(self) -> None:
        """Completes an overlapped gather, until which a rank's weights are stale outside its own shard."""
        if self.overlaps_param_gather:
            self.ddp.start_param_sync(force_sync=True)

    def shard_of(self, parameter: Tensor) -> tuple[int, dict[str, Tensor]]:
        """Returns where this rank's shard of the flattened parameter starts, and its master weights and moments."""
        for chained in self._chained:
            found = compat.main_param_shard(chained, parameter)
            if found:
                start, shard = found
                moments = {name: chained.optimizer.state[shard][name] for name in MOMENTS}
                return start, {"weights": shard.detach(), **moments}
        return 0, {}

    def finish_load(self, updates: int) -> None:
        """Brings the model and the step count in line with shards that a checkpoint was loaded into."""
        self._set_step_count(updates)
        self._copy_to_model()

    @contextmanager
    def reference_weights(self) -> Iterator[None]:
        """Swaps the starting weights in. Each rank keeps only its own shard of them, in host memory."""
        assert self._reference, "The plan keeps no reference model."
        self.finish_param_gather()
        current = [shard.clone() for shard in self._param_shards()]
        self._load_param_shards(self._reference)
        try:
            yield
        finally:
            self._load_param_shards(current)

    def _step_with_host_moments(self, learning_rate: float) -> None:
        """Megatron's own offload needs a GPU, and keeps its state where our checkpoints would not find it."""
        for chained in self._chained:
            for group in chained.param_groups:
                for shard in group["params"]:
                    moments = chained.optimizer.state[shard]
                    update_in_pieces(shard, moments, self.updates, self._adam, learning_rate, group["weight_decay"])
        self._copy_to_model()
        if self._is_on_gpu:
            torch.cuda.synchronize()  # a save reads the moments on the host

    def _copy_to_model(self) -> None:
        for chained in self._chained:
            compat.copy_main_params_to_model(chained)
        self.ddp.start_param_sync(force_sync=True)

    def _clip_gradients(self, norm: float) -> None:
        if not self.max_norm:
            return
        scale = self.max_norm / (norm + 1e-6)
        gradients = [shard.grad for group in self._param_groups() for shard in group["params"]]
        if scale < 1 and gradients:  # a rank may have none
            scale_all_(gradients, scale)

    def _param_groups(self) -> list[dict[str, Any]]:
        return [group for chained in self._chained for group in chained.param_groups]

    def _set_step_count(self, updates: int) -> None:
        self.updates = updates
        for chained in self._chained:
            for group in chained.optimizer.param_groups:
                if "fused" not in group:  # Transformer Engine counts by group, and PyTorch by tensor
                    group["step"] = updates
                    continue
                for shard in group["params"]:
                    chained.optimizer.state[shard]["step"] = torch.full((), float(updates), device=shard.device)

    def _load_param_shards(self, sources: list[Tensor]) -> None:
        for shard, source in zip(self._param_shards(), sources, strict=True):
            shard.copy_(source, non_blocking=True)
        self.ddp.start_param_sync(force_sync=True)

    def _param_shards(self) -> Iterator[Tensor]:
        for buffer in self.ddp.buffers + self.ddp.expert_parallel_buffers:
            for bucket in buffer.buckets:
                yield local_shard(bucket.param_data, buffer.data_parallel_group)
