"""Samples completions from the trainer's own weights: a scheduler, a paged KV cache and a graphed decode step."""
