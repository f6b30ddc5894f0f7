"""Other tools' keys that change speed, memory or logging, and not the adapter. A run lists them with the reason.

A name that ends in * stands for all that start so. unsupported.py is asked first, and has the exceptions.
"""

WITHOUT_EFFECT = {
    "the planner chooses memory and layout; to set them, see parallel, recompute and offload_weights": """
        gradient_checkpointing* activation_checkpointing* disable_gradient_checkpointing selective_checkpointing
        use_reentrant_gc use_unsloth_gc activation_offloading ple_cpu_offload offload_folder lora_on_cpu tiled_mlp*
        deepspeed deepcompile fsdp fsdp_* ddp ddp_* dp_shard_size dp_replicate_size expert_parallel_* parallelism_config
        context_parallel.* heads_k_stride ring_attn_func use_mca use_hyper_parallel hyper_parallel_args kt_*
        device device_map quantization_device_map max_memory gpu_memory_limit low_cpu_mem_usage use_cpu no_cuda
        qlora_sharded_model_loading experimental_skip_move_to_device accelerator_config auto_find_batch_size
        torch_empty_cache_steps gc_steps gc_collect_steps use_cache use_kv_cache ignore_bias_buffers
        eval_batch_size per_device_eval_batch_size eval_accumulation_steps eval_do_concat_batches
        eval_use_gather_object precompute_ref_log_probs precompute_ref_batch_size dpo_use_logits_to_keep""",
    "ranks are started by --nproc or a launcher": """
        world_size local_rank master_addr master_port use_ray ray_* resources_per_worker placement_strategy""",
    "lorafleet chooses the kernels and their precision": """
        flash_att* flash_optimum attention attn_implementation sdp_attention sdpa_varlen xformers_attention
        sage_attention flex_attention flex_attn_compile_kwargs eager_attention large_head_attention fused_attn_kernel
        gemma4_hybrid_attn_impl fa_varlen_kwargs_in_collator liger_* use_liger* enable_liger_kernel
        dpo_use_liger_kernel use_unsloth unsloth_* cut_cross_entropy* chunked_cross_entropy* lora_mlp_kernel
        lora_qkv_kernel lora_o_kernel lora_embedding_kernel torch_compile* use_kernels use_v1_kernels autotune_*
        use_scattermoe use_sonicmoe experts_implementation expert_backend moe_grouped_backend moe_dequant_chunk_size
        moe_bnb_fast use_dsv4_kernels use_glm_dsa_kernels dsv4_* tf32 upcast_layernorm upcast_lmhead_output
        cast_lm_head_to_fp32 embeddings_skip_upcast fp32_norms fp32_norm_classes lora_fp32_gradients
        peft_autocast_adapter_dtype bf16_full_eval fp16_full_eval fp8_* nf4_backend bnb_4bit_compute_dtype
        bnb_4bit_quant_storage full_determinism torchdistx_path resize_token_embeddings_to_32x
        optim_args.foreach optim_args.fused optim_args.bf16_stochastic_round""",
    "rows are always packed without padding": """
        max_packed_sequence_len pad_to_sequence_len pad_to_multiple_of padding_free dpo_padding_free batch_flattening
        eval_sample_packing eval_packing sample_packing_* packing_strategy multipack_real_batches pretrain_multipack_*
        pretraining_sample_concatenation streaming_multipack_buffer_size padding_side pad_token
        special_tokens.pad_token special_tokens.unk_token ignore_pad_token_for_loss""",
    "each step takes rows at random, by seed, and they are balanced over the ranks": """
        group_by_length sortish_sampler length_column_name balance_labels label_balance_window_optim_steps data_seed
        shuffle_dataset""",
    "data is tokenized once on all cores, and cached until it changes; see cache_dir": """
        dataset_prepared_path skip_prepare_dataset num_dataset_shards_to_save dataset_processes dataset_num_proc
        preprocessing_* preprocess_iterable is_preprocess overwrite_cache tokenized_path data_shared_file_system
        dataloader_* remove_unused_columns dataset_keep_in_memory buffer_size total_num_tokens
        total_supervised_tokens""",
    "the validation set comes only from eval_data or val_size": "dataset_test_split",
    "only text is trained on, and a row with images, video or audio is refused": """
        processor_type processor_kwargs image_* video_* audio_sampling_rate use_audio_in_video crop_to_patches
        media_dir freeze_mm_modules""",
    "every step goes to metrics.jsonl and report.html; see report_to and report_rows": """
        logging_* plot_loss log_level* log_on_each_node debug disable_tqdm include_tokens_per_second include_tkps
        include_num_input_tokens_seen include_effective_tokens_per_second skip_memory_metrics print_param_status
        comet_* use_comet swanlab_* use_swanlab trackio_* use_trackio otel_* use_otel_metrics project profiler_*
        sync_profiler_* enable_torch_profiler profile_modules log_completions* log_multimodal log_unique_prompts
        num_completions_to_print eval_table_size eval_table_max_new_tokens eval_max_new_tokens generate_samples
        num_generation_samples generation_max_new_tokens generation_temperature generation_top_p generation_top_k
        generation_prompt_ratio generation_do_sample dpo_generate_during_eval""",
    "trackers use their own login and settings": "run_name wandb_* mlflow_* hf_mlflow_log_artifacts",
    "all validation rows are scored together, also before step 1; for more, see `lorafleet eval`": """
        do_eval eval_on_start eval_delay eval_on_each_dataset eval_sequence_len compute_accuracy prediction_loss_only
        include_for_metrics batch_eval_metrics num_generations_eval eval_causal_lm_metrics do_bench_eval bench_*
        lm_eval_* do_causal_lm_eval predict_with_generate""",
    "a run stops by itself only when its loss is not finite; see early_stopping_patience": "loss_watchdog_*",
    "checkpoints are always complete, never overwritten, and resumed automatically": """
        overwrite_output_dir save_only_model save_safetensors save_first_step save_on_each_node dynamic_checkpoint
        enable_jit_checkpoint auto_resume_from_checkpoints restore_callback_states_from_checkpoint
        tokenizer_save_jinja_files""",
    "the best step is the one with the best validation loss or reward": "metric_for_best_model greater_is_better",
    "a run uploads nothing; see `lorafleet publish`": "push_to_hub hub_* push_dataset_to_hub",
    "the Hub's login is `hf auth login`": "hf_hub_token hf_use_auth_token ms_hub_token om_hub_token",
    "the model's own files decide, and its code is never run": """
        model_type type_of_model cls_model_config tokenizer_type tokenizer_use_fast use_fast_tokenizer
        trust_remote_code is_llama_derived_model is_mistral_derived_model is_qwen_derived_model
        is_falcon_derived_model lora_fan_in_fan_out resize_vocab mean_resizing_embeddings
        model_quantization_config_kwargs peft_layers_pattern model_config.use_cache""",
    "the chat template says which token ends an answer": "eot_tokens add_eos_token",
    "answers are sampled by the model that is trained, without vLLM": """
        vllm vllm_* use_vllm sglang_* use_data_producer async_prefetch prefetch_depth streaming_partial_batch
        streaming_min_groups reward_num_workers skip_zero_advantage_batches ds3_gather_for_generation
        cache_implementation use_transformers_paged use_transformers_continuous_batching
        transformers_continuous_batching_config""",
    "for after the run; see `lorafleet generate`, `merge` and `export`": """
        do_sample num_beams eval_num_beams length_penalty skip_special_tokens generation_max_length
        generation_num_beams generation_config infer_backend infer_dtype gradio_* merge_lora merge_method export
        export_* quantization""",
    # Their switches are in unsupported.py.
    "settings of a method that is off": """
        galore_* qgalore_* apollo_* badam_* dion_* adam_beta3 adam_epsilon2 grokfast_* pissa_iter pissa_convert oft_*
        module_dropout freeze_trainable_* freeze_extra_modules lisa_step_interval lisa_layers_attribute relora_*
        jagged_restart_warmup_steps jagged_restart_anneal_steps mixlora_* mora spectrum_* kd_* ebft ppo_*
        reward_model_* center_rewards_coefficient num_labels eaft_* asft_alpha pose_* scaling_softmax_* sapo_* vespo_*
        ref_model_mixup_alpha ref_model_sync_steps entropy_target entropy_coef_* replay_recompute_logps
        reroll_max_groups discopop_tau f_alpha_divergence_coef nvfp4_merge_aware_start_step lr_div_factor
        gptq_* nemo_gym_* dense_mixer diffusion diffusion_decision hatchery llmcompressor coreweave""",
    "only the other tool needs it": "strict axolotl_config_path max_prompt_length max_prompt_len label_names",
}

# Axolotl's plugins that only bring kernels, a layout, logging or a benchmark after the run.
HARMLESS_PLUGINS = (
    "LigerPlugin",
    "CutCrossEntropyPlugin",
    "KernelsPlugin",
    "FlaSm120ShimPlugin",
    "ExpertParallelPlugin",
    "ContextParallelPlugin",
    "SwanLabPlugin",
    "LMEvalPlugin",
)
