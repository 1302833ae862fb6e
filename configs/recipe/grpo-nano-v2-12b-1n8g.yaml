# @package _global_
# GRPO on Nemotron-Nano-v2 12B, a hybrid of Mamba-2 and attention. Needs 8 GPUs of 80 GB.
defaults:
  - override /model: nemotron-nano-v2-12b
  - override /data: openr1-math
cluster: {device: cuda, num_nodes: 1, gpus_per_node: 8}
policy:
  max_total_sequence_length: 512
  megatron_cfg:
    tensor_model_parallel_size: 8
    sequence_parallel: true
    optimizer: {lr: 1.0e-6}
grpo: {num_prompts_per_step: 32, num_generations_per_prompt: 16}
