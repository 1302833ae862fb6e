# @package _global_
# GRPO on Qwen3.5-9B's language model. Needs 8 GPUs of 80 GB.
defaults:
  - override /model: qwen3.5-9b
  - override /data: openr1-math
cluster: {device: cuda, num_nodes: 1, gpus_per_node: 8}
policy:
  max_total_sequence_length: 4096
  megatron_cfg:
    tensor_model_parallel_size: 4
    sequence_parallel: true
    activation_checkpointing: true
    optimizer: {lr: 1.0e-6}
grpo: {num_prompts_per_step: 32, num_generations_per_prompt: 16}
