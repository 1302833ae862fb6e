# @package _global_
# DAPO on DeepSeek-V3. Needs 64 nodes of 8 GPUs of 80 GB.
defaults:
  - override /algorithm: dapo
  - override /model: deepseek-v3
  - override /data: openr1-math
cluster: {device: cuda, num_nodes: 64, gpus_per_node: 8}
policy:
  max_total_sequence_length: 1536
  megatron_cfg:
    tensor_model_parallel_size: 8
    sequence_parallel: true
    context_parallel_size: 4
    pipeline_model_parallel_size: 8
    expert_model_parallel_size: 32
    activation_checkpointing: true
    optimizer: {lr: 1.0e-6}
grpo: {num_prompts_per_step: 64, num_generations_per_prompt: 16}
loss_fn: {use_importance_sampling_correction: true}
