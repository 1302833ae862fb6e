# @package _global_
# Dr. GRPO (Liu et al., 2025): normalises by neither a sample's length nor a group's standard deviation.
algorithm: grpo
grpo: {normalize_rewards: false}
loss_fn: {normalize_by_max_length: true}
