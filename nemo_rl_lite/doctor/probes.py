"""Looks inside a check's processes. Only they import torch."""

from typing import Any

import numpy as np


def import_libraries() -> str | None:
    """All that a worker needs. Returns the version of CUDA that torch is built for."""
    import torch

    import nemo_rl_lite.worker.dtensor.backend
    import nemo_rl_lite.worker.megatron.backend
    import nemo_rl_lite.worker.worker  # noqa: F401

    return torch.version.cuda


def first_gpu() -> tuple[str, tuple[int, int]]:
    """Its name and compute capability, after some arithmetic on it."""
    import torch

    assert torch.ones(2, device="cuda").sum().item() == 2
    return torch.cuda.get_device_name(), torch.cuda.get_device_capability()


def gradients(worker: Any) -> dict[str, np.ndarray]:
    """Returns the last update's gradients under Hugging Face's names, on the first rank."""
    return worker.backend.whole_gradients()


def move_cache(worker: Any) -> None:
    """Makes the next KV cache and states lie elsewhere, as they may after training, and spoils the old ones."""
    if not worker.plan.packs:  # the model's own cache lasts for one call
        return
    caches = worker.sampler.runner.caches
    worker.in_the_way = [cache.data.fill_(float("nan")) for cache in caches]
    worker.sampler.release()
    worker.backend.prepare_for_sampling()  # weights that the sampler had of its own are gone too
    for cache in caches:
        cache.data = cache.anchor
