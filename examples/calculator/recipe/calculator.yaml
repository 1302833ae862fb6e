# @package _global_
# GRPO teaches the model to use the calculator every time. Run the recipe calculator-warm-up first.
data:
  train: {data_path: outputs/calculator-data/train.jsonl}
  validation: {data_path: outputs/calculator-data/validation.jsonl}
env:
  tools: [examples/calculator/tool.py:calculate]
policy:
  model_name: outputs/calculator-warm-up/hf
  max_total_sequence_length: 256
  generation: {max_new_tokens: 40}
  megatron_cfg:
    optimizer: {lr: 1.0e-5}
grpo:
  max_rollout_turns: 2
  max_num_steps: 6
  num_prompts_per_step: 4
  val_at_start: true
