# @package _global_
policy: {model_name: nvidia/NVIDIA-Nemotron-Nano-12B-v2}
