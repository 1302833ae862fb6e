# @package _global_
# SFT on Qwen2.5-1.5B with GSM8K. Needs one GPU of 80 GB.
defaults:
  - override /algorithm: sft
  - override /model: qwen2.5-1.5b
  - override /data: gsm8k
cluster: {device: cuda, gpus_per_node: 1}
policy:
  train_global_batch_size: 32
  megatron_cfg:
    optimizer: {lr: 1.0e-5}
    scheduler: {lr_decay_style: cosine, lr_warmup_iters: 10}
