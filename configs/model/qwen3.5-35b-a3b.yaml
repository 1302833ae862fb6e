# @package _global_
policy: {model_name: Qwen/Qwen3.5-35B-A3B-Base}
