# @package _global_
# GRPO on Llama-3.1-8B with GSM8K. Needs one node of 8 GPUs of 80 GB, and you must accept the model's licence.
defaults:
  - override /model: llama3.1-8b
  - override /parallel: tp2
  - override /data: gsm8k
cluster: {device: cuda, gpus_per_node: 8}
policy:
  max_total_sequence_length: 2048
  generation: {max_new_tokens: 1024}
  megatron_cfg:
    optimizer: {lr: 1.0e-6}
grpo: {num_prompts_per_step: 64, num_generations_per_prompt: 16}
loss_fn: {reference_policy_kl_penalty: 0.01}
