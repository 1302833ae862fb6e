# @package _global_
# GRPO on GLM-4.7-Flash, on the DTensor backend. Needs 4 nodes of 8 GPUs of 80 GB.
defaults:
  - override /model: glm4.7-flash
  - override /data: openr1-math
cluster: {device: cuda, num_nodes: 4, gpus_per_node: 8}
policy:
  max_total_sequence_length: 10240
  generation: {max_new_tokens: 8192}
  dtensor_cfg:
    enabled: true
    tensor_parallel_size: 4
    activation_checkpointing: true
  optimizer: {lr: 1.0e-6}
grpo: {num_prompts_per_step: 32, num_generations_per_prompt: 16}
