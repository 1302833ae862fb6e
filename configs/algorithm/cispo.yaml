# @package _global_
# CISPO (MiniMax, 2025): caps the importance ratio, but keeps every token's gradient.
# The cap is 1 + ratio_clip_max = 5, as in ScaleRL (Khatri et al., 2025).
algorithm: grpo
loss_fn: {use_cispo: true, ratio_clip_max: 4.0}
