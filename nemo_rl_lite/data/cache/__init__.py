"""Stores tokenised data and tokenizers on disk, under a hash of their inputs."""
