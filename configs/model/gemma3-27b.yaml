# @package _global_
policy: {model_name: google/gemma-3-27b-it}
