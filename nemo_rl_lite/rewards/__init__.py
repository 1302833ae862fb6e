"""Reward functions follow TRL's convention: lists in, by keyword, and one float or None for each completion out."""

from nemo_rl_lite.rewards.dapo import dapo_math_reward
from nemo_rl_lite.rewards.mathematics import math_reward
from nemo_rl_lite.rewards.text import exact_match_reward, format_reward, length_reward, parse_completion

__all__ = [
    "dapo_math_reward",
    "exact_match_reward",
    "format_reward",
    "length_reward",
    "math_reward",
    "parse_completion",
]
