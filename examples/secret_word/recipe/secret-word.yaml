# @package _global_
# GRPO teaches SmolLM2-135M to guess a secret word from hints. Run make_data.py first.
defaults:
  - override /model: smollm2-135m
data:
  train: {data_path: outputs/secret-word-data/train.jsonl}
  validation: {data_path: outputs/secret-word-data/validation.jsonl}
env:
  environment: examples/secret_word/game.py:SecretWord
policy:
  max_total_sequence_length: 256
  generation: {max_new_tokens: 8}
  megatron_cfg:
    optimizer: {lr: 1.5e-5}
grpo:
  max_rollout_turns: 3
  max_num_steps: 16
  num_prompts_per_step: 6
  num_generations_per_prompt: 6
  val_at_start: true
