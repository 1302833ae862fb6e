"""Submits a run to Slurm."""
