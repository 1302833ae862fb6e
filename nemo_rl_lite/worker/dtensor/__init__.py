"""The training backend on transformers' own modules, with PyTorch's FSDP2."""
