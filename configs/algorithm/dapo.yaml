# @package _global_
# DAPO (Yu et al., 2025): a higher upper clip, dynamic sampling and overlong reward shaping, with the token-level loss.
algorithm: grpo
grpo:
  use_dynamic_sampling: true
  reward_shaping: {enabled: true}
loss_fn: {ratio_clip_max: 0.28}
