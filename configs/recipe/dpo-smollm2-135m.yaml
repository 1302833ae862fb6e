# @package _global_
# DPO teaches SmolLM2-135M to prefer the right number. Runs anywhere: 2 to 6 minutes on 2 cores.
defaults:
  - override /algorithm: dpo
  - override /model: smollm2-135m
  - override /data: counting-pairs
policy:
  max_total_sequence_length: 512
  train_global_batch_size: 8
  optimizer: {lr: 2.0e-5}
  scheduler: {lr_decay_style: linear, lr_warmup_iters: 5}
dpo:
  val_at_start: true
