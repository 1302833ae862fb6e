# @package _global_
# GSPO (Zheng et al., 2025): one importance ratio for each sequence, with a narrow clip range.
algorithm: grpo
loss_fn:
  sequence_level_importance_ratios: true
  token_level_loss: false
  ratio_clip_min: 3.0e-4
  ratio_clip_max: 4.0e-4
