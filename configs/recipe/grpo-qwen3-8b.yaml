# @package _global_
# GRPO on Qwen3-8B with GSM8K. Needs one node of 8 GPUs of 80 GB.
defaults:
  - override /model: qwen3-8b
  - override /parallel: tp2
  - override /data: gsm8k
cluster: {device: cuda, gpus_per_node: 8}
policy:
  max_total_sequence_length: 4096
  generation: {max_new_tokens: 3072}
  megatron_cfg:
    optimizer: {lr: 1.0e-6}
grpo: {num_prompts_per_step: 64, num_generations_per_prompt: 16}
loss_fn: {reference_policy_kl_penalty: 0.01}
