# @package _global_
# Submits a Slurm job, or uses the current allocation if there is one.
cluster: {launcher: slurm}
