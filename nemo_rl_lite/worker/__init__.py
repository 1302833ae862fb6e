"""One process for each GPU. It holds a shard of the model, and trains it and samples from it."""
