"""The learning rate of each step."""

import math

from nemo_rl_lite.config.policy import PolicyConfig


def learning_rate(step: int, steps: int, config: PolicyConfig) -> float:
    """Steps count from 1. The decay would reach `min_lr` one step after the last, so that no step is wasted."""
    peak = config.optimizer.lr
    floor = config.optimizer.min_lr
    warmup = config.scheduler.lr_warmup_iters
    start = config.scheduler.lr_warmup_init
    if step <= warmup and start is not None:
        return start + (peak - start) * (step - 1) / warmup
    if step <= warmup:
        return peak * step / warmup
    decay_steps = max(1, (config.scheduler.lr_decay_iters or steps) - warmup)
    progress = min(1, (step - warmup - 1) / decay_steps)
    share = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return floor + (peak - floor) * share[config.scheduler.lr_decay_style]
