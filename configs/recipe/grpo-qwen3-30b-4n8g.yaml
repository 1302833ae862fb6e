# @package _global_
# GRPO on Qwen3-30B-A3B with a 40K context. Needs 4 nodes of 8 GPUs of 80 GB.
defaults:
  - override /model: qwen3-30b-a3b
  - override /data: openr1-math
cluster: {device: cuda, num_nodes: 4, gpus_per_node: 8}
policy:
  max_total_sequence_length: 40960
  megatron_cfg:
    tensor_model_parallel_size: 4
    sequence_parallel: true
    context_parallel_size: 8
    expert_model_parallel_size: 8
    activation_checkpointing: true
    optimizer: {lr: 1.0e-6}
grpo: {num_prompts_per_step: 32, num_generations_per_prompt: 16}
loss_fn: {use_importance_sampling_correction: true}
