# @package _global_
# GRPO on DeepSeek-V3 with a 16K context. Needs 32 nodes of 4 GPUs of 180 GiB.
defaults:
  - override /model: deepseek-v3
  - override /data: openr1-math
cluster: {device: cuda, num_nodes: 32, gpus_per_node: 4, gpu_memory_gib: 180}
policy:
  max_total_sequence_length: 16384
  megatron_cfg:
    tensor_model_parallel_size: 4
    sequence_parallel: true
    context_parallel_size: 2
    pipeline_model_parallel_size: 4
    expert_model_parallel_size: 16
    activation_checkpointing: true
    optimizer: {lr: 1.0e-6}
grpo: {num_prompts_per_step: 32, num_generations_per_prompt: 16}
loss_fn: {use_importance_sampling_correction: true}
