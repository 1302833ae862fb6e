"""Starts or joins a Ray cluster, and runs one actor for each worker."""
