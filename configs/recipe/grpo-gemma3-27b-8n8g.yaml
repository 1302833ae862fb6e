# @package _global_
# GRPO on Gemma 3 27B's language model, on the DTensor backend. Needs 8 nodes of 8 GPUs of 80 GB.
defaults:
  - override /model: gemma3-27b
  - override /data: openr1-math
cluster: {device: cuda, num_nodes: 8, gpus_per_node: 8}
policy:
  max_total_sequence_length: 16384
  dtensor_cfg:
    enabled: true
    tensor_parallel_size: 8
    sequence_parallel: true
    activation_checkpointing: true
  optimizer: {lr: 3.0e-7}
grpo: {num_prompts_per_step: 64, num_generations_per_prompt: 32}
