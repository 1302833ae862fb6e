# @package _global_
# GSM8K (Cobbe et al., 2021; MIT licence).
# ${if_same:a,b,value} gives value if a equals b, and null otherwise. So if you override data.train.data_path, GSM8K's
# subset and validation split no longer apply.
data:
  train:
    data_path: openai/gsm8k
    subset: ${if_same:${.data_path},openai/gsm8k,main}
  validation:
    data_path: ${if_same:${..train.data_path},openai/gsm8k,openai/gsm8k}
    subset: ${if_same:${.data_path},openai/gsm8k,main}
    split: ${if_same:${.data_path},openai/gsm8k,test}
