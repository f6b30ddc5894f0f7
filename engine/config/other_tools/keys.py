"""The keys of Axolotl, LLaMA-Factory, TRL, transformers and alpaca-lora that become keys of ours."""

from collections.abc import Mapping

# Our key, and the other tools' names for it. `trl.top_p` is the key `top_p` in Axolotl's block `trl`.
RENAMED = {
    "model": "model_name_or_path base_model model_name",
    "revision": "model_revision revision_of_model",
    "max_length": "max_seq_length sequence_len cutoff_len max_seq_len",
    "epochs": "num_train_epochs num_epochs",
    "global_batch_size": "batch_size",
    "lora_r": "lora_rank",
    "lora_target_modules": "target_modules lora_target",
    "lora_exclude_modules": "exclude_modules",
    "use_rslora": "peft_use_rslora",
    "optimizer": "optim",
    "lr_scheduler": "lr_scheduler_type",
    "learning_rate": "lr",
    "adam_epsilon": "optim_args.eps",
    "embedding_learning_rate": "embedding_lr",
    "val_size": "val_set_size",
    "init_adapter": "lora_model_dir adapter_name_or_path",
    "resume": "resume_from_checkpoint",
    "keep_best": "load_best_model_at_end",
    "early_stopping_patience": "early_stopping_steps",
    "train_on_inputs": "train_on_prompt",
    "add_tokens": "tokens add_special_tokens new_special_tokens special_tokens.additional_special_tokens",
    "eos_token": "special_tokens.eos_token",
    "max_rows": "max_samples",
    "long_rows": "excess_length_strategy",
    "drop_duplicates": "dataset_exact_deduplication",
    "chat_template": "template prompt_template_name chat_template_path",
    "chat_template_kwargs": "trl.chat_template_kwargs",
    "system_prompt": "default_system default_system_message",
    "dtype": "torch_dtype",
    "report_project": "mlflow_experiment_name",
    "output_router_logits": "model_config.output_router_logits",
    "router_aux_loss_coef": "moe_aux_loss_coef model_config.router_aux_loss_coef",
    "kto_desirable_weight": "kto_chosen_weight desirable_weight",
    "kto_undesirable_weight": "kto_rejected_weight undesirable_weight",
}

# The same, for keys that are renamed only under GRPO. Axolotl's other trainers do not read them.
RENAMED_UNDER_GRPO = {
    "max_new_tokens": "trl.max_completion_length max_completion_length",
    "grpo_loss": "trl.loss_type loss_type",
    "grpo_epsilon": "trl.epsilon epsilon",
    "grpo_epsilon_high": "trl.epsilon_high epsilon_high",
    "reward_weights": "trl.reward_weights",
    "num_generations": "trl.num_generations",
    "temperature": "trl.temperature",
    "top_p": "trl.top_p",
    "importance_sampling_level": "trl.importance_sampling_level",
    "scale_rewards": "trl.scale_rewards",
    "mask_truncated_completions": "trl.mask_truncated_completions",
    "num_iterations": "trl.num_iterations",
    "shuffle": "shuffle_dataset",
}

# Our key, and the other tools' keys that it is computed from, by the other files in this folder.
COMPUTED = {
    "data": "data_path dataset dataset_name datasets pretraining_dataset dataset_dir dataset_config "
    "dataset_train_split streaming dataset_streaming",
    "eval_data": "eval_dataset test_datasets",
    "columns": "dataset_text_field",
    "global_batch_size": "per_device_train_batch_size micro_batch_size gradient_accumulation_steps "
    "sample_packing packing neat_packing tensor_parallel_size",
    "lora_target_modules": "lora_target_linear",
    "lora_exclude_modules": "peft_layers_to_transform",
    "train_embeddings": "lora_modules_to_save modules_to_save additional_target",
    "quantize": "load_in_4bit load_in_8bit adapter quantization_bit quantize_moe_experts fp8",
    "dtype": "bf16 fp16 pure_bf16 bfloat16 float16 float32",
    "context_parallel": "context_parallel_size sequence_parallel_degree",
    "offload_weights": "layer_offloading use_kt",
    "warmup_steps": "warmup_ratio",
    "objective": "rl stage pref_loss",
    "dpo_beta": "trl.beta rl_beta pref_beta beta",
    "orpo_beta": "orpo_alpha",
    "simpo_sft_weight": "cpo_alpha",
    "reward": "trl.reward_funcs reward_funcs",
    "chat_template": "chat_template_jinja tokenizer_use_mistral_common",
    "chat_template_kwargs": "enable_thinking preserve_thinking",
    "shuffle": "disable_shuffling shuffle_merged_datasets curriculum_sampling",
    "eval_steps": "eval_strategy evaluation_strategy evals_per_epoch",
    "save_steps": "save_strategy saves_per_epoch",
    "report_to": "use_tensorboard use_wandb use_mlflow wandb_project",
}

# Keys that hold a mapping, whose entries are translated one by one.
BLOCKS = ("trl", "special_tokens", "model_config", "bnb_config_kwargs", "context_parallel")

# AdamW under the names of its implementations. Those that quantize its state become the 8-bit one.
_ADAMW = """adamw_torch adamw_torch_fused adamw_hf adamw_apex_fused adamw_torch_xla adamw_torch_npu_fused
    adamw_anyprecision optimi_adamw paged_adamw paged_adamw_32bit"""
_QUANTIZED_ADAMW = """adamw_bnb_8bit paged_adamw_8bit adamw_torch_8bit adamw_torch_4bit ao_adamw_8bit ao_adamw_4bit
    ao_adamw_fp8 flash_adamw"""

# For some of our keys, the other tools' values and ours.
SPELLINGS: dict[str, Mapping[str, object]] = {
    "optimizer": dict.fromkeys(_ADAMW.split(), "adamw") | dict.fromkeys(_QUANTIZED_ADAMW.split(), "adamw_8bit"),
    "early_stopping_patience": {"false": 0},
    "long_rows": {"truncate": "cut", "raise": "refuse"},
    "dtype": {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"},
    "scale_rewards": {"true": "group", "false": "none"},
}
