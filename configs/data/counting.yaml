# @package _global_
# The quickstart's task. examples/make_counting_data.py generates these files.
data:
  train:
    data_path: ${configs:}/data/counting/train.jsonl
  validation:
    data_path: ${configs:}/data/counting/validation.jsonl
