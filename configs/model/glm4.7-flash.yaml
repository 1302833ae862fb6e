# @package _global_
policy: {model_name: zai-org/GLM-4.7-Flash}
