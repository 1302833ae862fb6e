# @package _global_
# SFT on Llama-3.1-8B with GSM8K. Needs one node of 8 GPUs of 80 GB, and you must accept the model's licence.
defaults:
  - override /algorithm: sft
  - override /model: llama3.1-8b
  - override /parallel: tp2
  - override /data: gsm8k
cluster: {device: cuda, gpus_per_node: 8}
policy:
  train_global_batch_size: 128
  megatron_cfg:
    optimizer: {lr: 1.0e-5}
    scheduler: {lr_decay_style: cosine, lr_warmup_iters: 10}
