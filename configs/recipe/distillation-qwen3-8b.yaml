# @package _global_
# Qwen3-8B learns from Qwen3-30B-A3B on OpenR1-Math's problems. Needs one node of 8 GPUs of 80 GB.
defaults:
  - override /algorithm: distillation
  - override /model: qwen3-8b
  - override /parallel: tp2
  - override /data: openr1-math
cluster: {device: cuda, gpus_per_node: 8}
teacher:
  model_name: Qwen/Qwen3-30B-A3B
  megatron_cfg: {expert_model_parallel_size: 8}
policy:
  max_total_sequence_length: 8192
  optimizer: {lr: 2.0e-6}
distillation: {num_prompts_per_step: 128, max_num_steps: 200}
loss_fn: {kl_type: reverse}
env: {rewards: [math]}  # only to show the progress
