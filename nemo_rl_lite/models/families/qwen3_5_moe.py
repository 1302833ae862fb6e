"""Qwen3.5 with experts as it is published, inside the wrapper with a vision tower."""

from nemo_rl_lite.models.families import qwen3_5, qwen3_5_moe_text

FAMILY = qwen3_5.wrapped(qwen3_5_moe_text.FAMILY, "qwen3_5_moe")
