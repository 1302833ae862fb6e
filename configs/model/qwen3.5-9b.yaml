# @package _global_
policy: {model_name: Qwen/Qwen3.5-9B-Base}
