# @package _global_
# GRPO on gpt-oss-20b. Needs 8 nodes of 4 GPUs of 180 GiB.
defaults:
  - override /model: gpt-oss-20b
  - override /data: openr1-math
cluster: {device: cuda, num_nodes: 8, gpus_per_node: 4, gpu_memory_gib: 180}
policy:
  max_total_sequence_length: 4096
  megatron_cfg:
    tensor_model_parallel_size: 2
    sequence_parallel: true
    expert_model_parallel_size: 4
    optimizer: {lr: 1.0e-6}
grpo: {num_prompts_per_step: 64, num_generations_per_prompt: 16}
loss_fn: {use_importance_sampling_correction: true}
