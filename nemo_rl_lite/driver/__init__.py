"""The one process that holds the data and runs the training loop. It holds no model."""
