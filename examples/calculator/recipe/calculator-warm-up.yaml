# @package _global_
# SFT teaches SmolLM2-135M how to call a tool. Run make_data.py first.
defaults:
  - override /algorithm: sft
  - override /model: smollm2-135m
data:
  train: {data_path: outputs/calculator-data/demonstrations.jsonl}
policy:
  max_total_sequence_length: 256
  train_global_batch_size: 6
  tokenizer: {chat_template: examples/calculator/template.jinja}
  megatron_cfg:
    optimizer: {lr: 1.0e-4}
    scheduler: {lr_decay_style: linear}
sft: {max_num_steps: 30}
