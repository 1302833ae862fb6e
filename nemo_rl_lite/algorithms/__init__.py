"""The algorithms, one in each file. They know no rank and no device, and the driver hands them all that they use."""

from importlib import import_module
from typing import Any

from nemo_rl_lite.algorithms.base import Algorithm

MODULES = ("sft", "grpo", "dpo", "rm", "distillation")
"""The files in this folder that define an `ALGORITHM`."""

_CLASSES = [import_module(f"{__name__}.{module}").ALGORITHM for module in MODULES]
ALGORITHMS: dict[str, type[Algorithm[Any]]] = {algorithm.name: algorithm for algorithm in _CLASSES}
