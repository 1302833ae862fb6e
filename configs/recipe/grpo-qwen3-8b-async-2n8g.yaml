# @package _global_
# Asynchronous GRPO on Qwen3-8B with long reasoning: one node trains and one samples. Needs 2 nodes of 8 GPUs of 80 GB.
defaults:
  - override /model: qwen3-8b
  - override /parallel: tp2
  - override /data: openr1-math
cluster: {device: cuda, num_nodes: 2, gpus_per_node: 8}
policy:
  max_total_sequence_length: 8192
  optimizer: {lr: 1.0e-6}
  generation:
    colocated: {enabled: false, resources: {num_nodes: 1}}
grpo:
  num_prompts_per_step: 64
  num_generations_per_prompt: 16
  async_grpo: {enabled: true, max_trajectory_age_steps: 2, in_flight_weight_updates: true}
