"""The training backend on Megatron-core: the model, its weights, the optimizer and checkpoints."""
