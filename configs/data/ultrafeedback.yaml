# @package _global_
# UltraFeedback (Cui et al., 2023) as the pairs that trained Zephyr (Tunstall et al., 2023; MIT licence).
data:
  train:
    data_path: HuggingFaceH4/ultrafeedback_binarized
    split: ${if_same:${.data_path},HuggingFaceH4/ultrafeedback_binarized,train_prefs}
    split_validation_size: 0.01
