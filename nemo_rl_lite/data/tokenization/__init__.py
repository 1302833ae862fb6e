"""Loads the tokenizer, encodes rows and decodes completions."""
