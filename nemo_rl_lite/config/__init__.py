"""Every setting with its type, default and meaning, and how Hydra puts a run's settings together."""
