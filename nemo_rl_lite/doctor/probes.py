"""Looks inside a check's processes. Only they import torch."""

from typing import Any

import numpy as np


def import_libraries() -> str | None:
    """All that a worker needs. Returns the version of CUDA that torch is built for."""
    import torch

    import nemo_rl_lite.worker.worker  # noqa: F401

    return torch.version.cuda


def first_gpu() -> tuple[str, tuple[int, int]]:
    """Its name and compute capability, after some arithmetic on it."""
    import torch

    assert torch.ones(2, device="cuda").sum().item() == 2
    return torch.cuda.get_device_name(), torch.cuda.get_device_capability()


def gradients(worker: Any) -> dict[str, np.ndarray]:
    """Returns the last update's gradients under Hugging Face's names, on the first rank."""
    import torch
    import torch.distributed as dist
    from megatron.core import parallel_state

    from nemo_rl_lite.worker.megatron import weights

    model = worker.backend.model
    dense_group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    trained = [spec for spec in worker.backend.trained_weight_map if model.get_parameter(spec.parameter).requires_grad]
    is_expert = {spec.parameter: spec.is_expert for spec in trained}
    whole = {}
    for name in is_expert:
        parameter = model.get_parameter(name)
        first, shards = worker.backend.optimizer.shard_of(parameter)
        owned = slice(first, first + len(shards.get("weights", ())))  # only there is the sum complete
        whole[name] = torch.zeros_like(parameter.main_grad)
        whole[name].view(-1)[owned] = parameter.main_grad.flatten()[owned]
        group = parallel_state.get_expert_data_parallel_group() if is_expert[name] else dense_group
        dist.all_reduce(whole[name], group=group)
    return {name: tensor.cpu().numpy() for name, tensor in weights.whole_tensors(trained, whole.__getitem__)}


def move_cache(worker: Any) -> None:
    """Makes the next KV cache lie elsewhere, as it may after training, and spoils the old one."""
    worker.in_the_way = worker.sampler.kv_cache.data.fill_(float("nan"))
    worker.sampler.release()
    worker.sampler.kv_cache.data = worker.sampler.kv_cache.anchor
