"""Samples completions for prompts, answers their tool calls and scores them."""
