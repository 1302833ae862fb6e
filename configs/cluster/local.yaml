# @package _global_
# Runs on this machine, or on the Ray cluster at RAY_ADDRESS if that is set.
cluster: {launcher: ray}
