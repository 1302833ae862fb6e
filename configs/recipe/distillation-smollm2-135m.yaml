# @package _global_
# SmolLM2-135M learns from the quickstart's result. Runs anywhere, after the quickstart: 2 to 6 minutes on 2 cores.
defaults:
  - override /algorithm: distillation
  - override /model: smollm2-135m
  - override /data: counting
teacher: {model_name: outputs/quickstart/hf}
policy:
  max_total_sequence_length: 512
  generation: {max_new_tokens: 12}
  optimizer: {lr: 2.0e-5}
distillation:
  max_num_steps: 20
  num_prompts_per_step: 16
  val_at_start: true
env: {rewards: [math]}  # only to show the progress
