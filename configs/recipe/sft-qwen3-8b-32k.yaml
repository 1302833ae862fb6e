# @package _global_
# SFT on Qwen3-8B with long reasoning, using TP 2 and CP 4. Needs one node of 8 GPUs of 80 GB.
defaults:
  - override /algorithm: sft
  - override /model: qwen3-8b
  - override /parallel: tp2_cp4
  - override /data: openr1-math
cluster: {device: cuda, gpus_per_node: 8}
policy:
  max_total_sequence_length: 32768
  train_global_batch_size: 64
  megatron_cfg:
    optimizer: {lr: 1.0e-5}
    scheduler: {lr_decay_style: cosine, lr_warmup_iters: 50}
