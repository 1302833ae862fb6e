"""The most that one worker could compute, which MFU is measured against."""

import timeit

import torch

from nemo_rl_lite.planning.plan import Plan
from nemo_rl_lite.worker.ops.matmul import product

# Dense bfloat16 TFLOP/s from NVIDIA's data sheets. The first name that is part of the device's counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


@torch.no_grad()
def peak_flops(plan: Plan) -> float:
    """Returns the FLOP/s from the settings, or else from the GPU's data sheet, or else from a timed matrix multiply."""
    if plan.settings.cluster.peak_tflops:
        return plan.settings.cluster.peak_tflops * 1e12
    if plan.device == "cuda" and plan.precision == "bfloat16":
        for name, tflops in PEAK_TFLOPS.items():
            if name in torch.cuda.get_device_name():
                return tflops * 1e12
    size = _saturating_size(plan.device)
    square = torch.rand(size, size, dtype=getattr(torch, plan.precision), device=plan.device)
    seconds = min(timeit.repeat(lambda: product(square, square.T)[0, 0].item(), number=1, repeat=5))
    return 2 * size**3 / seconds


def _saturating_size(device: str) -> int:
    """Returns the side of a square matrix that is large enough to keep the device busy."""
    if device == "cuda":
        return 4096
    return 512 if torch.get_num_threads() == 1 else 1024
