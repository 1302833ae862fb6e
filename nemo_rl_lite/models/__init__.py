"""Hugging Face models as files: finding them, reading their shape and weights, and writing them."""
