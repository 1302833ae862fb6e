# The defaults come from the schema in nemo_rl_lite/config/ and nemo_rl_lite/algorithms/, which also declares the
# algorithms. These config groups override the defaults, a recipe overrides the groups, and key=value on the command
# line overrides everything.
defaults:
  - schema
  - algorithm: grpo
  - model: null
  - parallel: null
  - data: null
  - cluster: local
  - logger: null
  - _self_
