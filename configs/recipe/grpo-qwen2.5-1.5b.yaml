# @package _global_
# GRPO on Qwen2.5-1.5B with GSM8K. Needs one GPU of 80 GB.
defaults:
  - override /model: qwen2.5-1.5b
  - override /data: gsm8k
cluster: {device: cuda, gpus_per_node: 1}
policy:
  max_total_sequence_length: 2048
  generation: {max_new_tokens: 1024}
  megatron_cfg:
    optimizer: {lr: 1.0e-6}
grpo: {num_prompts_per_step: 32, num_generations_per_prompt: 16}
