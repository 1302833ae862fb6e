"""What differs between CPU and GPU for every operation: which kernels run, and how host arrays get there."""

import os

import numpy as np
import torch
from torch import Tensor


def uses_triton(tensor: Tensor) -> bool:
    """Returns whether Triton's kernels can run on this tensor. Its interpreter runs them on CPU tensors, slowly."""
    return tensor.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"


def to_device(array: np.ndarray, device: torch.device | str) -> Tensor:
    """Copies an array without waiting for the GPU, so that the next microbatch is packed while it works."""
    tensor = torch.from_numpy(array)
    return tensor if str(device) == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
