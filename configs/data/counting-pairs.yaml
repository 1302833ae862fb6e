# @package _global_
# The quickstart's questions as preference pairs. examples/make_counting_data.py generates these files.
data:
  train:
    data_path: ${configs:}/data/counting_pairs/train.jsonl
  validation:
    data_path: ${configs:}/data/counting_pairs/validation.jsonl
