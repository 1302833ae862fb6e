"""Tensor operations and kernels that any backend can use. Nothing here imports Megatron."""
