"""The section `loss_fn`, which GRPO and distillation share, as they do in NeMo-RL."""

from nemo_rl_lite.algorithms.kl_loss import KlConfig
from nemo_rl_lite.algorithms.ppo_loss import LossFnConfig
from nemo_rl_lite.config.section import Section


class SharedLossFnConfig(KlConfig, LossFnConfig):
    """The settings under `loss_fn`."""


def keys_of_others(own: type[Section], algorithm: str) -> dict[str, str]:
    """Returns the keys that one algorithm does not read, as `Algorithm.unused_settings` does."""
    others = SharedLossFnConfig.model_fields.keys() - own.model_fields.keys()
    return {f"loss_fn.{name}": f"algorithm={algorithm}" for name in others}
