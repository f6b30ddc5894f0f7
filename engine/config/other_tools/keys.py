"""The keys of Axolotl, LLaMA-Factory, TRL, transformers and alpaca-lora that can be handled by looking them up."""

from collections.abc import Mapping
from typing import NamedTuple

# Our key, and the other tools' names for it.
RENAMED = {
    "model": "model_name_or_path base_model model_name",
    "max_length": "max_seq_length sequence_len cutoff_len max_seq_len",
    "epochs": "num_train_epochs num_epochs",
    "global_batch_size": "batch_size",
    "lora_r": "lora_rank",
    "lora_target_modules": "target_modules lora_target",
    "use_rslora": "peft_use_rslora",
    "optimizer": "optim",
    "lr_scheduler": "lr_scheduler_type",
    "learning_rate": "lr",
    "embedding_learning_rate": "embedding_lr",
    "val_size": "val_set_size",
    "init_adapter": "lora_model_dir adapter_name_or_path",
    "resume": "resume_from_checkpoint",
    "keep_best": "load_best_model_at_end",
    "early_stopping_patience": "early_stopping_steps",
    "dpo_beta": "beta rl_beta pref_beta",
    "train_on_inputs": "train_on_prompt",
    "add_tokens": "tokens add_special_tokens new_special_tokens",
    "max_rows": "max_samples",
    "long_rows": "excess_length_strategy",
    "chat_template": "template prompt_template_name chat_template_path",
    "dtype": "torch_dtype",
    "report_project": "mlflow_experiment_name",
}

# Our key, and the other tools' keys that translate.py and data.py compute it from.
COMPUTED = {
    "data": "data_path dataset dataset_name datasets pretraining_dataset dataset_dir dataset_config "
    "dataset_train_split streaming",
    "eval_data": "eval_dataset test_datasets",
    "columns": "dataset_text_field",
    "global_batch_size": "per_device_train_batch_size micro_batch_size gradient_accumulation_steps sample_packing "
    "packing neat_packing",
    "lora_target_modules": "lora_target_linear",
    "train_embeddings": "lora_modules_to_save modules_to_save additional_target",
    "quantize": "load_in_4bit load_in_8bit adapter quantization_bit quantize_moe_experts",
    "dtype": "bf16 fp16 pure_bf16",
    "warmup_steps": "warmup_ratio",
    "objective": "rl stage",
    "chat_template": "chat_template_jinja",
    "eos_token": "special_tokens",
    "shuffle": "disable_shuffling shuffle_merged_datasets",
    "eval_steps": "eval_strategy evaluation_strategy evals_per_epoch",
    "save_steps": "save_strategy saves_per_epoch",
    "report_to": "use_tensorboard use_wandb use_mlflow wandb_project",
}

# For some of our keys, the other tools' values and ours.
SPELLINGS: dict[str, Mapping[str, object]] = {
    "optimizer": dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused"), "adamw")
    | dict.fromkeys(("paged_adamw_32bit", "paged_adamw"), "adamw")
    | dict.fromkeys(("adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit", "adamw_torch_4bit"), "adamw_8bit"),
    "early_stopping_patience": {"false": 0},
    "long_rows": {"truncate": "cut"},
    "dtype": {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"},
}

# Keys that are ignored, by the reason that the user is given. A name may end in *.
WITHOUT_EFFECT = {
    "the planner chooses memory and layout; see recompute and parallel": """
        gradient_checkpointing* disable_gradient_checkpointing use_reentrant_gc use_unsloth_gc activation_offloading
        deepspeed fsdp fsdp_* ddp ddp_* local_rank device device_map max_memory gpu_memory_limit low_cpu_mem_usage
        auto_find_batch_size torch_empty_cache_steps gc_steps offload_folder lora_on_cpu world_size use_cpu no_cuda
        eval_batch_size per_device_eval_batch_size eval_accumulation_steps use_cache expert_parallel_*
        experimental_skip_move_to_device""",
    "the kernels and precision are the engine's own": """
        flash_att* attention attn_implementation sdp_attention xformers_attention flex_attention eager_attention tf32
        liger_* use_liger* enable_liger_kernel use_unsloth unsloth_* cut_cross_entropy chunked_cross_entropy
        lora_mlp_kernel lora_qkv_kernel lora_o_kernel torch_compile* upcast_layernorm upcast_lmhead_output
        embeddings_skip_upcast bnb_4bit_compute_dtype bnb_4bit_quant_storage lora_fan_in_fan_out bf16_full_eval
        fp16_full_eval use_kernels use_v1_kernels use_scattermoe use_sonicmoe experts_implementation fused_attn_kernel
        gemma4_hybrid_attn_impl""",
    "rows are always packed without padding": """
        pad_to_sequence_len pad_to_multiple_of padding_free eval_sample_packing eval_packing sample_packing_*
        packing_strategy group_by_length multipack_real_batches pretrain_multipack_* padding_side pad_token""",
    "data is tokenized once on all cores, and cached until it changes; see cache_dir": """
        dataset_prepared_path dataset_processes dataset_num_proc preprocessing_* overwrite_cache tokenized_path
        dataloader_* remove_unused_columns dataset_keep_in_memory buffer_size dataset_test_split""",
    "every step goes to metrics.jsonl and report.html": """
        logging_* plot_loss log_level debug disable_tqdm include_tokens_per_second include_num_input_tokens_seen
        include_effective_tokens_per_second include_tkps run_name wandb_* mlflow_* comet_* use_comet swanlab_*
        use_swanlab eval_table_size eval_table_max_new_tokens eval_max_new_tokens do_eval
        compute_accuracy print_param_status loss_watchdog_*""",
    "checkpoints are always whole, never overwritten, and resumed by themselves": """
        overwrite_output_dir save_only_model save_safetensors save_first_step save_on_each_node
        auto_resume_from_checkpoints restore_callback_states_from_checkpoint""",
    "the best step is the one with the lowest held-out loss": "metric_for_best_model greater_is_better",
    "nothing is uploaded, and the Hub's login is `hf auth login`": "push_to_hub hub_* hf_hub_token hf_use_auth_token",
    "the model's own files decide, and its code is never run": """
        model_type tokenizer_type tokenizer_use_fast use_fast_tokenizer trust_remote_code is_llama_derived_model
        is_mistral_derived_model is_qwen_derived_model is_falcon_derived_model resize_vocab
        model_quantization_config_kwargs""",
    "this always happens here, or it concerns only the other tool": """
        strict add_eos_token data_seed precompute_ref_log_probs max_prompt_length eot_tokens eval_on_start""",
}


class Fixed(NamedTuple):
    """Keys whose value lorafleet cannot change. Any other value is refused, since ignoring it changes the result."""

    keys: str
    allowed: tuple[str, ...]  # if empty, the keys must be off
    explanation: str


FIXED = [
    Fixed("finetuning_type", ("lora",), "Only LoRA is trained"),
    Fixed("use_peft do_train", ("true",), "A LoRA adapter is always trained"),
    Fixed("lora_task_type task_type", ("causal_lm",), "Only causal language models are trained"),
    Fixed("init_lora_weights peft_init_lora_weights", ("true",), "Make such an adapter with PEFT, for init_adapter"),
    Fixed(
        """use_dora peft_use_dora pissa_init loraplus_lr_ratio use_galore use_apollo use_badam use_muon use_adam_mini
        use_llama_pro relora relora_steps lisa_n_layers peft_layers_to_transform peft_layer_replication lora_bias
        unfrozen_parameters create_new_adapter embedding_lr_scale peft""",
        (),
        "Only plain LoRA and rsLoRA are trained",
    ),
    Fixed(
        "neftune_noise_alpha noisy_embedding_alpha label_smoothing_factor use_dft_loss",
        (),
        "The loss is plain cross-entropy",
    ),
    Fixed(
        "moe_aux_loss_coef router_aux_loss_coef output_router_logits",
        (),
        "For the routers' balancing loss, set output_router_logits and router_aux_loss_coef in the model's config.json",
    ),
    Fixed("pref_loss", ("sigmoid",), "DPO has only the sigmoid loss"),
    Fixed("loss_type", ("sigmoid", "nll", "chunked_nll"), "The loss is cross-entropy, or DPO's sigmoid"),
    Fixed(
        "pref_ftx dpo_label_smoothing label_smoothing rpo_alpha dpo_use_weighting ref_model ref_model_adapters",
        (),
        "DPO has only the sigmoid loss, against the starting model",
    ),
    Fixed("adam_beta1", ("0.9",), "AdamW's betas are 0.9 and 0.999"),
    Fixed("adam_beta2", ("0.999",), "AdamW's betas are 0.9 and 0.999"),
    Fixed("adam_epsilon", ("1e-08",), "AdamW's epsilon is 1e-8"),
    Fixed("optim_args lr_scheduler_kwargs cosine_min_lr_ratio lr_quadratic_warmup", (), "Those options do not exist"),
    Fixed("early_stopping_threshold", (), "Any lower held-out loss counts as a gain"),
    Fixed("do_predict predict_with_generate do_causal_lm_eval", (), "Use `lorafleet generate` after the run"),
    Fixed("bnb_4bit_quant_type quantization_type", ("nf4",), "4 bits are NF4"),
    Fixed("double_quantization bnb_4bit_use_double_quant use_bnb_nested_quant", ("true",), "NF4 is double-quantized"),
    Fixed("quantization_method", ("bnb", "bitsandbytes"), "quantize has bitsandbytes' formats"),
    Fixed("model_quantization_config", ("mxfp4config",), "A quantized checkpoint is loaded as it is stored"),
    Fixed("gptq", (), "quantize has bitsandbytes' formats"),
    Fixed(
        "rope_scaling shift_attn s2_attention model_config overrides_of_model_config tokenizer_config",
        (),
        "The model runs as its folder says; edit a copy of that",
    ),
    Fixed("model_revision revision_of_model", ("main",), "Download that revision, and give its folder"),
    Fixed("assistant_only_loss completion_only_loss", ("true",), "Set train_on_inputs to train on the prompts too"),
    Fixed("mask_history", (), "Every answer is trained on, except those with weight: 0"),
    Fixed("default_system default_system_message tool_format", (), "Put that into the rows or the chat template"),
    Fixed("mix_strategy", ("concat",), "Sources are joined and shuffled"),
    Fixed("interleave_probs dataset_exact_deduplication curriculum_sampling", (), "Sources are joined and shuffled"),
    Fixed("plugins", (), "Other tools' plugins cannot run"),
]
# Axolotl's plugins that only bring kernels or a layout.
HARMLESS_PLUGINS = ("LigerPlugin", "CutCrossEntropyPlugin", "KernelsPlugin", "ExpertParallelPlugin")
