# @package _global_
# Makes SmolLM2-135M a reward model that prefers the right number. Runs anywhere: 4 to 12 minutes on 2 cores.
defaults:
  - override /algorithm: rm
  - override /model: smollm2-135m
  - override /data: counting-pairs
policy:
  max_total_sequence_length: 512
  train_global_batch_size: 8
  optimizer: {lr: 5.0e-5}
  scheduler: {lr_decay_style: linear, lr_warmup_iters: 5}
rm:
  max_num_epochs: 2
  val_at_start: true
