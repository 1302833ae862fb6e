# @package _global_
# DPO on Qwen3-8B with UltraFeedback. Needs one node of 8 GPUs of 80 GB.
defaults:
  - override /algorithm: dpo
  - override /model: qwen3-8b
  - override /parallel: tp2
  - override /data: ultrafeedback
cluster: {device: cuda, gpus_per_node: 8}
policy:
  max_total_sequence_length: 4096
  train_global_batch_size: 128
  optimizer: {lr: 5.0e-7}
  scheduler: {lr_decay_style: cosine, lr_warmup_iters: 40}
