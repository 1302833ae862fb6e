# @package _global_
# RLOO (Ahmadian et al., 2024): the baseline is the mean reward of the group's other samples. All tokens weigh the same.
algorithm: grpo
grpo: {use_leave_one_out_baseline: true, normalize_rewards: false}
