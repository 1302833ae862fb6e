# The fate of each of NeMo-RL's keys. The converter, the hints for unknown keys and docs/from-nemo-rl.md all read this.
#
# In a key, {a,b} stands for each of the two, ALGORITHM for each algorithm's section, SOURCE for data.train,
# data.validation and data.default, and a last * for all that is under it. The longest match wins. Keys under `teacher`
# and `env.reward_model` that are not listed have the fate of the same key under `policy`.
# `to` is the setting of ours that a hint names. `unless` has the values, beside null, that a refused key may have.

carries over:
  - keys:
      - ALGORITHM.{max_num_epochs,val_at_start,val_at_end}
      - "{grpo,distillation}.{num_prompts_per_step,num_generations_per_prompt,max_rollout_turns}"
      - grpo.{use_dynamic_sampling,dynamic_sampling_max_gen_batches,batch_multiplier,overlong_filtering}
      - grpo.{advantage_clip_low,advantage_clip_high,val_num_generations_per_prompt}
      - grpo.reward_scaling.{enabled,source_min,source_max,target_min,target_max}
      - grpo.reward_shaping.{enabled,overlong_buffer_length,overlong_buffer_penalty}
      - grpo.reward_shaping.{max_response_length,stop_properly_penalty_coef}
      - grpo.async_grpo.{enabled,max_trajectory_age_steps,in_flight_weight_updates}
      - dpo.{reference_policy_kl_penalty,preference_loss_weight,sft_loss_weight}
      - dpo.{preference_average_log_probs,sft_average_log_probs}
      - distillation.topk_logits_k
      - loss_fn.{reference_policy_kl_penalty,reference_policy_kl_type,kl_input_clamp_value,kl_output_clamp_value}
      - loss_fn.{ratio_clip_min,ratio_clip_max,ratio_clip_c,use_cispo}
      - loss_fn.{sequence_level_importance_ratios,kl_type,mixed_kl_weight,zero_outside_topk}
      - policy.{precision,train_global_batch_size,router_replay.enabled}
      - policy.tokenizer.chat_template_kwargs.*
      - policy.megatron_cfg.{tensor_model,context,pipeline_model,expert_model}_parallel_size
      - policy.megatron_cfg.{sequence_parallel,activation_checkpointing,fp8_cfg.enabled,fp8_cfg.fp8_recipe}
      - policy.megatron_cfg.distributed_data_parallel_config.{overlap_grad_reduce,overlap_param_gather}
      - policy.dtensor_cfg.{tensor_parallel_size,context_parallel_size,sequence_parallel}
      - policy.dtensor_cfg.{activation_checkpointing,cpu_offload}
      - policy.generation.{max_new_tokens,temperature,top_p,stop_strings,stop_token_ids,colocated.enabled}
      - "{teacher,env.reward_model}.{model_name,precision}"
      - "{teacher,env.reward_model}.megatron_cfg.{tensor_model,context,pipeline_model,expert_model}_parallel_size"
      - "{teacher,env.reward_model}.dtensor_cfg.{enabled,tensor_parallel_size,context_parallel_size,cpu_offload}"
      - data.shuffle
      - cluster.{num_nodes,gpus_per_node}
      - checkpointing.{enabled,save_period,higher_is_better,checkpoint_must_save_by}
      - logger.{wandb_enabled,tensorboard_enabled,mlflow_enabled,wandb.project,wandb.name}
      - logger.mlflow.{experiment_name,run_name,tracking_uri}

translated:
  - keys: [ALGORITHM.max_num_steps]
    note: The run ends at the lesser of steps and epochs (`stop_at_first_limit`), and short batches are left out (`data.drop_last`).
  - keys: [ALGORITHM.seed]
    to: seed
    note: The same seed gives another order of rows and other samples here.
  - keys: [ALGORITHM.val_period, grpo.val_start_at, checkpointing.keep_top_k]
    note: A negative step becomes 0, which turns it off. `keep_top_k=null` keeps all checkpoints.
  - keys: ["{grpo,distillation}.{max_val_samples,val_batch_size}", "{sft,dpo,rm}.{val_batches,val_global_batch_size}"]
    to: ALGORITHM.max_val_samples
    note: It becomes the number of rows in NeMo-RL's validation batches.
  - keys:
      - grpo.{normalize_rewards,use_leave_one_out_baseline}
      - grpo.adv_estimator.{name,normalize_rewards,use_leave_one_out_baseline,minus_baseline}
    note: The estimator's keys win. Leave-one-out also sets `grpo.use_leave_one_out_std`, and `reinforce_plus_plus` sets `grpo.whiten_advantages`. Other estimators are refused.
  - keys: [loss_fn.use_on_policy_kl_approximation]
    note: "`loss_fn.kl_importance_ratio` becomes `sampler` if it is true, and else `current`. With top-k or top-p, `loss_fn.untruncated_kl` is set."
  - keys: [loss_fn.use_importance_sampling_correction, "loss_fn.truncated_importance_sampling_{ratio,ratio_min,type}"]
    note: The correction is off unless it is asked for, and without a type its weights have no bound.
  - keys: ["loss_fn.{token_level_loss,normalization}"]
    to: loss_fn.token_level_loss
    note: "`global_token_mean` is the token-level loss, and `sequence_mean` is not. Other normalisations are refused."
  - keys: ["loss_fn.{force_on_policy_ratio,disable_ppo_ratio}"]
    note: With one update in a step the ratio is exactly 1 here. With more, they are refused.
  - keys: ["async_rl.sampler.{name,max_lookahead_versions,max_staleness_versions}"]
    to: grpo.async_grpo.max_trajectory_age_steps
    note: The sampler `in_order` becomes a fixed lag, and others are refused.
  - keys: [policy.model_name, policy.tokenizer.name, env.reward_model.tokenizer.name]
    note: The placeholder in the DeepSeek recipes becomes `deepseek-ai/DeepSeek-V3`. A tokenizer of the model's own name follows the model.
  - keys: [policy.tokenizer.chat_template]
    note: "`default` is the tokenizer's template, and `null` is raw text with no BOS token added."
  - keys: [policy.max_total_sequence_length, "policy.generation.{vllm_cfg,mcore_generation_config,trtllm_cfg}.max_model_len"]
    to: policy.max_total_sequence_length
    note: The least counts.
  - keys: [policy.make_sequence_length_divisible_by]
    note: A value that is too small for the layout is raised, with a remark that shows the rule.
  - keys: [policy.sequence_packing.train_mb_tokens]
    note: It counts if you type it. A file's value gives way to one that fills the GPU.
  - keys: ["policy.{megatron_cfg,dtensor_cfg}.enabled"]
    to: policy.dtensor_cfg.enabled
    note: They choose the backend, and with it the optimizer's keys that count.
  - keys: ["{policy,teacher,env.reward_model}.automodel_cfg.*"]
    to: policy.dtensor_cfg.enabled
    note: It is read as `dtensor_cfg`, whose newer name it is.
  - keys: [policy.dequantize_base_checkpoint]
    to: policy.dtensor_cfg.enabled
    note: The run takes Megatron in the same layout, since only that backend reads quantised weights.
  - keys: ["policy.dtensor_cfg.{expert,pipeline}_parallel_size"]
    to: policy.megatron_cfg.expert_model_parallel_size
    note: The DTensor backend has FSDP in place of EP and PP, which may be slower. A remark says so.
  - keys: [policy.megatron_cfg.fp8_cfg.fp8, policy.megatron_cfg.first_last_layers_bf16]
    to: policy.megatron_cfg.fp8_cfg.fp8_recipe
    note: The format follows the recipe. It is `e4m3` with `blockwise` and `mxfp8`, and else `hybrid`. Another is refused, and so are layers that stay in bfloat16.
  - keys: [policy.max_grad_norm, policy.megatron_cfg.optimizer.clip_grad]
    to: policy.max_grad_norm
    note: Megatron reads `clip_grad`, and DTensor `max_grad_norm`. A typed `max_grad_norm` wins on both.
  - keys: [policy.optimizer.name, "policy.optimizer.kwargs.{lr,weight_decay,betas,eps}"]
    to: policy.optimizer.lr
    note: "`AdamW` and `FusedAdam` become `policy.optimizer`, with `decay_norms_and_biases`. Others are refused."
  - keys: [policy.scheduler, policy.scheduler.name, policy.scheduler.kwargs.*]
    to: policy.scheduler.lr_decay_style
    note: A linear warm-up, and then a constant rate or a linear or cosine decay, become `policy.scheduler`. Others are refused.
  - keys:
      - policy.megatron_cfg.optimizer.{lr,min_lr,weight_decay,adam_beta1,adam_beta2,adam_eps,optimizer_cpu_offload}
      - policy.megatron_cfg.scheduler.{lr_decay_style,lr_decay_iters,lr_warmup_iters,lr_warmup_init}
    note: They keep their names under `policy.optimizer` and `policy.scheduler`.
  - keys: ["policy.megatron_cfg.scheduler.{start,end}_weight_decay"]
    to: policy.optimizer.weight_decay
    note: They win over the optimizer's weight decay, and must be equal.
  - keys:
      - policy.megatron_cfg.peft.{enabled,dim,alpha,lora_A_init_method,exclude_modules,share_expert_adapters}
      - policy.dtensor_cfg.lora_cfg.{enabled,dim,alpha,lora_A_init,exclude_modules,match_all_linear}
    to: policy.lora.enabled
    note: They become `policy.lora`, which gives the output head no adapter and each expert its own. Only Nemotron-H's `out_proj` can be excluded.
  - keys: [policy.megatron_cfg.freeze_moe_router]
    note: Without EP it becomes `if_any`, since the model may have no experts.
  - keys:
      - policy.megatron_cfg.{moe_router_load_balancing_type,moe_router_bias_update_rate}
      - policy.megatron_cfg.{,model_overrides.}moe_aux_loss_coeff
    to: policy.megatron_cfg.moe_aux_loss_coeff
    note: If the model has experts, a balancing loss needs its coefficient, and an update of the routers' biases is refused.
  - keys: ["policy.megatron_cfg.mtp_{num_layers,loss_scaling_factor,detach_heads}"]
    note: Multi-token prediction is refused where its loss would reach the model's own weights.
  - keys: [policy.hf_config_overrides.max_position_embeddings]
    note: The limit in the model's `config.json` counts. A warning says so.
  - keys: [policy.generation.top_k, "policy.generation.val_{temperature,top_p,top_k}"]
    note: Validation's are set where they differ from training's.
  - keys: ["policy.generation.colocated.resources.{num_nodes,gpus_per_node}"]
    note: They give the samplers' share of the cluster.
  - keys:
      - policy.generation.backend
      - policy.generation.vllm_cfg.{tensor,pipeline,expert}_parallel_size
      - policy.generation.{trtllm_cfg.tensor_parallel_size,sglang_cfg.tp_size}
      - policy.generation.mcore_generation_config.{tensor,pipeline,expert}_model_parallel_size
    to: policy.generation.tensor_parallel_size
    note: The sampler is built in. Where it runs apart, it takes the engine's layout.
  - keys: ["policy.generation.{vllm_cfg,trtllm_cfg}.precision", policy.generation.vllm_cfg.kv_cache_dtype]
    note: Sampling keeps the trainer's precision. A warning says so if the file asks for FP8.
  - keys: [SOURCE.dataset_name, data.dataset_name, "SOURCE.{extract_answer,processor}"]
    to: data.train.data_path
    note: A name becomes a Hub id and its columns. A processor of your own is refused.
  - keys:
      - SOURCE.{data_path,subset,split,split_validation_size,repeat,max_samples}
      - SOURCE.{input_key,output_key,chat_key,prompt_key,chosen_key,rejected_key,system_key,tool_key}
    to: data.train.input_key
    note: They count for the datasets that read them. Held-out rows join the validation rows. `max_samples` is refused.
  - keys: [data.val_data_paths.*]
    to: data.validation.data_path
    note: These files take the place of `data.validation`.
  - keys: ["SOURCE.{prompt_file,system_prompt_file}"]
    to: data.default.prompt_file
    note: A relative path is looked for in the working folder, and then in the folders above the config.
  - keys: ["data.{max_input_seq_length,add_bos,add_eos,add_generation_prompt}", sft.only_unmask_final]
    note: They become the settings under `data` that give NeMo-RL's tokens and loss mask.
  - keys: [SOURCE.env_name, "env.{math,math_default,dapo}.math_verify_impl"]
    to: env.rewards
    note: "`math` becomes the reward `math` or `dapo_math`, and `reward_model` becomes `env.reward_model`. Others are refused."
  - keys: [checkpointing.checkpoint_dir]
    to: output_dir
    note: It holds all of a run's files. NeMo-RL's own checkpoints are not resumed.
  - keys: [checkpointing.metric_name]
    note: "`val:accuracy` becomes `val/reward`, and `val:val_loss` becomes `val/loss`."

not needed:
  - keys:
      - policy.{train_micro_batch_size,logprob_batch_size,generation_batch_size,logprob_chunk_size}
      - policy.{dynamic_batching,sequence_packing}.{enabled,logprob_mb_tokens,sequence_length_round}
      - policy.sequence_packing.{algorithm,microbatch_order,fuse_loss,pair_grouping_key,max_sequences_per_bin}
      - policy.dynamic_batching.train_mb_tokens
      - "{sft,dpo,rm}.val_micro_batch_size"
      - data.num_workers
    note: Sequences are always packed, into microbatches that are sized for the GPU.
  - keys:
      - policy.generation.{vllm_cfg,vllm_kwargs,sglang_cfg,trtllm_cfg,trtllm_kwargs}.*
      - policy.generation.{mcore_generation_config,dynamo_cfg,refit_cfg}.*
      - policy.generation.{port_range_low,port_range_high,refit_transport,use_async_rollouts}
      - policy.generation.{real_quant_export_cpu_offload,real_quant_ignore}
      - policy.{refit_buffer_size_gb,offload_optimizer_for_logprob,draft.*,tokenizer.use_fastokens}
      - grpo.async_grpo.{max_generation_failures,recompute_kv_cache_after_weight_updates}
      - grpo.skip_reference_policy_logprobs_calculation
      - policy.{offload_policy_before_refit,offload_optimizer_for_refit}
      - policy.generation.{lora_refit_mode,top_logprobs,model_name,disaggregation.*}
      - "{async_rl,data_plane,rollout_recovery,rollout_checkpointing}.*"
    note: They tune an inference engine, speculative decoding, or the transport of weights and samples.
  - keys:
      - policy.megatron_cfg.{apply_rope_fusion,bias_activation_fusion,gradient_accumulation_fusion,attention_backend}
      - policy.megatron_cfg.{use_fused_linear_logprobs,fused_linear_logprobs_chunk_size,defer_fp32_logits}
      - policy.megatron_cfg.{cuda_graph_impl,cuda_graph_modules,cuda_graph_warmup_steps,empty_unused_memory_level}
      - policy.megatron_cfg.{recompute_granularity,recompute_modules,fine_grained_activation_offloading,offload_modules}
      - policy.megatron_cfg.{num_layers_in_first_pipeline_stage,num_layers_in_last_pipeline_stage,pipeline_dtype}
      - policy.megatron_cfg.{virtual_pipeline_model_parallel_size,pipeline_model_parallel_layout,transformer_impl}
      - policy.megatron_cfg.{expert_tensor_parallel_size,moe_enable_deepep,moe_token_dispatcher_type,moe_grouped_gemm}
      - policy.megatron_cfg.{moe_flex_dispatcher_backend,moe_hybridep_num_sms,moe_permute_fusion,moe_router_dtype}
      - policy.megatron_cfg.{moe_shared_expert_overlap,moe_per_layer_logging,moe_router_enable_expert_bias}
      - policy.megatron_cfg.{use_fused_weighted_squared_relu,use_gloo_process_groups,mtp_use_repeated_layer}
      - policy.megatron_cfg.{converter_type,force_reconvert_from_hf,env_vars.*,checkpoint.*,fp8_cfg.fp8_param}
      - policy.megatron_cfg.{manual_gc,manual_gc_interval,clear_memory_caches_before_refit,flash_attention_version}
      - policy.megatron_cfg.{reuse_logits_storage,fp32_lm_head,distributed_timeout_minutes,train_iters}
      - policy.megatron_cfg.{moe_hybridep_prepad_packed_inputs,hybridep_use_mnnvl,hybridep_num_ranks_per_nvlink_domain}
      - policy.megatron_cfg.{moe_pad_experts_for_cuda_graph_inference,zero_train_gen_mismatch}
      - policy.megatron_cfg.inference_{moe_token_dispatcher_type,grouped_gemm_backend,cuda_graph_scope}
      - policy.megatron_cfg.{batch_invariant_mode,batch_invariant_backend,batch_invariant_collective}
      - policy.megatron_cfg.{num_layers_at_start_in_bf16,num_layers_at_end_in_bf16}
      - policy.megatron_cfg.fp8_cfg.force_clear_fp8_caches
      - policy.megatron_cfg.optimizer.{exp_avg_dtype,exp_avg_sq_dtype,store_param_remainders}
      - policy.megatron_cfg.distributed_data_parallel_config.{grad_reduce_in_fp32,average_in_collective}
      - policy.megatron_cfg.distributed_data_parallel_config.{use_custom_fsdp,data_parallel_sharding_strategy}
      - policy.megatron_cfg.optimizer.{bf16,params_dtype,use_distributed_optimizer,use_precision_aware_optimizer}
      - policy.megatron_cfg.optimizer.{optimizer_offload_fraction,overlap_cpu_optimizer_d2h_h2d,sgd_momentum}
      - policy.megatron_cfg.peft.{a2a_experimental,lora_dtype,dropout_position}
      - policy.dtensor_cfg.{_v2,custom_parallel_plan,dp_replicate_size,clear_cache_every_n_steps,defer_fsdp_grad_sync}
      - policy.dtensor_cfg.{env_vars.*,moe_parallelizer.*,lora_cfg.use_triton,lora_cfg.dropout_position}
      - policy.dtensor_cfg.{checkpoint.*,pipeline.*,deterministic,fsdp_output_dtype}
      - loss_fn.enable_torch_compile
      - policy.dtensor_cfg.automodel_kwargs.{force_hf,use_liger_kernel,attn_implementation,backend.*}
      - policy.optimizer.kwargs.{foreach,fused,master_weights,store_param_remainders,exp_avg_dtype,exp_avg_sq_dtype}
      - policy.{activation_checkpointing_enabled,disable_modelopt_layer_spec}
    note: They choose kernels, communication and number formats. Gradients and the optimizer's state are always float32.
  - keys:
      - policy.{megatron_cfg,dtensor_cfg.automodel_kwargs}.freeze_config.*
      - policy.quant_{batch_size,calib_data,calib_size,sequence_length}
      - policy.reward_model_cfg.enabled
      - grpo.{stop_at_validation_threshold,calculate_advantages_on_gpu,policy_failure_kinds}
      - grpo.{deduplicate_multimodal_data,debug_payload_metrics}
      - grpo.adv_estimator.{proximal_teacher_alpha,subtract_global_baseline,reward_weights}
      - loss_fn.truncated_importance_sampling_adaptive_{target_entropy,k_step,k_max,outer_bound}
      - reward_penalties.token_ids.*
      - data.{prompt_file,add_system_prompt,custom_dataloader,num_prompts_per_dataloader}
      - SOURCE.{seed,download_dir,cache_dir,legacy_validation_split,use_preserving_dataset}
    note: They have no effect on a text model or on their own, or only say how the data is loaded.
  - keys:
      - env.{math,math_default,dapo}.{num_workers,stop_strings}
      - env.reward_model.{batch_size,max_model_len,max_grad_norm,resources.*}
      - cluster.{master_port_range_low,master_port_range_high,segment_size}
      - checkpointing.{model_save_format,save_consolidated,save_optimizer,ft_save_period,ft_keep_latest_k}
      - checkpointing.{load_replay_buffer,save_data_plane,is_async,model_cache_dir,model_repo_id}
      - policy.megatron_cfg.scheduler.{override,use_checkpoint}_opt_param_scheduler
      - "{telemetry.*,loss_fn.metrics_level,env.should_log_nemo_gym_responses}"
      - logger.{log_dir,monitor_gpus,num_val_samples_to_print,swanlab_enabled,extra_backends}
      - logger.{wandb,mlflow,swanlab,tensorboard,gpu_monitoring}.*
    note: Workers are placed for you, and checkpoints and logs have [our own form](outputs.md).

refused:
  - keys: ["{ppo,value,value_loss_fn}.*"]
    note: There is no PPO with a value model.
  - keys: [env.should_use_nemo_gym]
    unless: [false]
    note: There is no NeMo Gym. An environment of ours is a Python class.
  - keys: [teachers, on_policy_distillation.enabled]
    unless: [false]
    note: Distillation is on-policy, from one teacher with the student's vocabulary.
  - keys: [policy.is_vlm, policy.tokenizer.use_processor, policy.tokenizer.video.*, policy.tokenizer.audio.*]
    unless: [false]
    note: Only text is trained.
  - keys: ["policy.{,generation.}quant_cfg", policy.generation.real_quant, policy.megatron_cfg.fp4_cfg.enabled]
    unless: [false]
    note: There is no quantisation-aware training, and no FP4.
  - keys: [policy.hf_config_overrides.*, policy.megatron_cfg.model_overrides.*, policy.generation.vllm_kwargs.hf_overrides.*]
    note: A model's config cannot be overridden. Change the `config.json` in a copy of the model's folder.
  - keys: ["policy.hf_config_overrides.{,text_config.}router_aux_loss_coef"]
    unless: [0]
    note: The DTensor backend has no balancing loss.
  - keys:
      - policy.megatron_cfg.{layernorm_epsilon,moe_router_num_groups,moe_router_group_topk}
      - policy.dtensor_cfg.automodel_kwargs.backend.fake_balanced_gate
      - policy.{megatron_cfg,dtensor_cfg.automodel_kwargs}.freeze_config.freeze_language_model
    unless: [false]
    note: The model is trained whole, and as its `config.json` describes it.
  - keys:
      - "{policy,checkpointing}.pretrained_checkpoint.*"
      - policy.{megatron_cfg.peft,dtensor_cfg.lora_cfg}.restore_from
      - env.reward_model.checkpoint_path
    note: A model must be in Hugging Face's format. Convert it in NeMo-RL first.
  - keys: [policy.megatron_cfg.optimizer.optimizer, policy.megatron_cfg.optimizer.fp16]
    unless: [adam, false]
    note: The optimizer is AdamW, in bfloat16 or float32.
  - keys: [policy.megatron_cfg.scheduler.weight_decay_incr_style]
    unless: [constant]
    note: The weight decay is constant.
  - keys: ["policy.{megatron_cfg.peft,dtensor_cfg.lora_cfg}.{target_modules,dropout}", policy.megatron_cfg.peft.lora_B_init_method]
    unless: [[], 0, zero]
    note: LoRA adapts every projection, without dropout, and B starts at 0.
  - keys: ["policy.generation.{bad_words,ignore_eos}", policy.generation.vllm_kwargs.quantization]
    unless: [[], false]
    note: The sampler bans no token, stops at EOS, and uses the trainer's weights.
  - keys: ["policy.generation.{vllm_cfg,mcore_generation_config}.logprobs_mode"]
    unless: [processed_logprobs]
    note: The sampler's log-probs are those that it samples from.
  - keys: [policy.reward_model_cfg.reward_model_type]
    unless: [bradley_terry]
    note: A reward model is trained with Bradley and Terry's loss.
  - keys: ["loss_fn.{use_kl_in_reward,positive_example_nll_weight,score_centering,seq_logprob_error_in_loss}"]
    unless: [false]
    note: The KL is a term of the loss, which has no other terms or corrections.
  - keys: [grpo.masked_reward_policy]
    unless: [include]
    note: Every sample that has a score counts in its group's baseline.
  - keys: ["policy.{,generation.}worker_extension_cls_fqn", policy.tokenizer.tokenizer_kwargs.*]
    note: Workers and tokenizers take no classes or arguments of your own.
  - keys:
      - grpo.{seq_logprob_error_threshold,invalid_tool_call_advantage,malformed_thinking_advantage}
      - reward_penalties.penalize_{duplicated_reasoning,empty_final_answer,malformed_think_tag,unwanted_tokens}
    unless: [false]
    note: No sample is masked or penalised for its form or its log-probs. A reward of your own can judge its form.
  - keys: [grpo.stop_at_validation_metric]
    note: A run does not stop early.
  - keys: [data.use_multiple_dataloader, data.backend]
    unless: [false, hf]
    note: There is one loader. `data.train.weights` blends its sources.
  - keys: [SOURCE.system_prompt]
    note: Put the text into a file, and name that in `system_prompt_file`.
  - keys: ["env.{math_multi_reward,code,code_jaccard,nemo_gym,sliding_puzzle_game}.*"]
    note: There is no such environment here. Write it as a class.
  - keys: ["env.{math,math_default,dapo}.verifier_type"]
    unless: [math]
    note: There is no grader for multiple choice. Write it as a reward.
