# @package _global_
# Asynchronous GRPO on Qwen3-30B-A3B: two nodes train and two sample. Needs 4 nodes of 8 GPUs of 80 GB.
defaults:
  - override /model: qwen3-30b-a3b
  - override /data: openr1-math
cluster: {device: cuda, num_nodes: 4, gpus_per_node: 8}
policy:
  max_total_sequence_length: 8192
  optimizer: {lr: 1.0e-6}
  megatron_cfg:
    tensor_model_parallel_size: 2
    sequence_parallel: true
    expert_model_parallel_size: 8
    activation_checkpointing: true
  generation:
    colocated: {enabled: false, resources: {num_nodes: 2}}
    expert_parallel_size: 4
grpo:
  num_prompts_per_step: 64
  num_generations_per_prompt: 16
  async_grpo: {enabled: true, max_trajectory_age_steps: 2, in_flight_weight_updates: true}
