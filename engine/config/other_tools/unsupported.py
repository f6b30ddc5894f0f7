"""Other tools' keys for features that lorafleet lacks. Ignoring one would change the result, so it is refused."""

from typing import NamedTuple

from engine.config.other_tools.draft import OFF


class Unsupported(NamedTuple):
    keys: str
    feature: str  # what the keys ask for, to follow "lorafleet has no"
    remedy: str = "Remove the key to train without it"
    allowed: tuple[str, ...] = OFF  # the values, as `canonical` writes them, that do not ask for it

    @property
    def problem(self) -> str:
        return f"lorafleet has no {self.feature}, and ignoring the key would change the result. {self.remedy}"


_TRUE = ("true",)
_EDIT_THE_MODEL = "Edit the files in a copy of the model, and remove the key"

_ADAPTERS = [
    Unsupported("finetuning_type", "method other than LoRA", "Write lora", ("lora",)),
    Unsupported("use_peft", "full fine-tuning", "Remove the key to train LoRA", _TRUE),
    Unsupported("unfrozen_parameters lisa_n_layers use_llama_pro", "training of the base model's own weights"),
    Unsupported("train_from_scratch reinit_weights", "training from random weights"),
    Unsupported("use_dora peft_use_dora", "DoRA"),
    Unsupported("pissa_init", "PiSSA initialization"),
    Unsupported("peft", "LoftQ initialization"),
    Unsupported("init_lora_weights peft_init_lora_weights", "initialization other than PEFT's default", allowed=_TRUE),
    Unsupported("relora relora_steps", "ReLoRA"),
    Unsupported("lora_bias", "biases on adapters"),
    Unsupported("peft_layer_replication", "replication of layers"),
    Unsupported("peft_ensure_weight_tying", "adapters that are tied to each other"),
    Unsupported(
        "lora_rank_pattern lora_alpha_pattern",
        "key for a rank or alpha by module",
        "Make such an adapter with PEFT, and give it as init_adapter",
    ),
    Unsupported(
        "peft_trainable_token_indices fix_untrained_tokens",
        "choice of embedding rows by index",
        "Remove the key; the embeddings of added and untrained tokens are trained automatically",
    ),
    Unsupported(
        "create_new_adapter",
        "second adapter on top of a first",
        "Run `lorafleet merge` on the first, and train on that model",
    ),
    Unsupported("adapter_folder", "adapters from the Hub", "Download it, and give its folder as init_adapter"),
]

_MODELS = [
    Unsupported("lora_task_type task_type", "task other than causal language modelling", allowed=("causal_lm",)),
    Unsupported("freeze_vision_tower freeze_multi_modal_projector", "training of image encoders", allowed=_TRUE),
    Unsupported("freeze_language_model", "training of image encoders"),
    Unsupported("diffusion_lm", "diffusion language models"),
    Unsupported("shift_attn s2_attention scaling_softmax use_pose", "shifted attention, scaled softmax or PoSE"),
    Unsupported("mixture_of_depths", "mixture of depths"),
    Unsupported("kt_use_lora_experts", "added experts"),
    Unsupported(
        "llama4_linearized_experts",
        "reader for checkpoints with Axolotl's linearized experts",
        "Give the original model, and remove the key",
    ),
    Unsupported(
        "rope_scaling model_config overrides_of_model_config overrides_of_model_kwargs model_kwargs model_init_kwargs",
        "overrides of the model's config.json",
        _EDIT_THE_MODEL,
    ),
    Unsupported(
        "base_model_config tokenizer_config",
        "config or tokenizer from another folder than the model's",
        _EDIT_THE_MODEL,
    ),
    Unsupported(
        "added_tokens_overrides split_special_tokens shrink_embeddings",
        "changes to the tokens that a model has",
        _EDIT_THE_MODEL,
    ),
    Unsupported("tokenizer_legacy", "override of the tokenizer's legacy setting", _EDIT_THE_MODEL, _TRUE),
    Unsupported("new_special_tokens_config", "initialization of tokens from descriptions", "List them in add_tokens"),
    Unsupported("init_special_tokens", "initialization of tokens from descriptions", allowed=("noise_init",)),
]

_USE_NF4 = "Give the 16-bit model with quantize: nf4, and remove the key"
_QUANTIZATION = [
    Unsupported("bnb_4bit_quant_type quantization_type", "4-bit type other than NF4", "Write nf4", ("nf4",)),
    Unsupported(
        "double_quantization bnb_4bit_use_double_quant use_bnb_nested_quant",
        "NF4 without double quantization",
        "Remove the key to train with double quantization",
        _TRUE,
    ),
    Unsupported("quantization_method", "HQQ, EETQ, GPTQ or AWQ", "Write bnb", ("bnb", "bitsandbytes")),
    Unsupported("bnb_config_kwargs", "support for this bitsandbytes option"),
    Unsupported("gptq", "GPTQ", _USE_NF4),
    Unsupported("use_onebitllms", "1.58-bit training"),
    Unsupported("qat", "quantization-aware training"),
    Unsupported("nvfp4_merge_aware", "NVFP4", _USE_NF4),
    Unsupported("model_quantization_config", "quantization by a transformers class", _USE_NF4, ("mxfp4config",)),
    Unsupported(
        "kt_weight_path kt_non_expert_weight_path kt_expert_checkpoint_path",
        "reader for KTransformers' weight files",
        "Remove the key, and set quantize: int8",
    ),
    Unsupported(
        "nonexpert_quantization gemma4_fp8_nonexpert gemma4_nf4_nonexpert llm_int8_skip_modules",
        "quantization of only some matrices",
        "Remove the key; quantize covers all",
    ),
]

_OPTIMIZERS = [
    Unsupported("use_galore use_apollo use_badam use_muon use_adam_mini", "optimizer other than AdamW and SGD"),
    Unsupported("optim_args optim_target_modules", "further optimizer arguments", "See adam_beta1 and adam_epsilon"),
    Unsupported("lr_groups embedding_lr_scale", "learning rates by group", "See embedding_learning_rate"),
    Unsupported(
        "lr_scheduler_kwargs cosine_min_lr_ratio cosine_constant_lr_ratio lr_quadratic_warmup jagged_restart_steps",
        "scheduler options such as a minimum learning rate or restarts",
    ),
    Unsupported(
        "early_stopping_threshold", "threshold for early stopping", "Remove the key, and any improvement counts"
    ),
]

_LOSSES = [
    Unsupported("neftune_noise_alpha noisy_embedding_alpha", "NEFTune"),
    Unsupported("label_smoothing_factor label_smoothing dpo_label_smoothing", "label smoothing"),
    Unsupported(
        "use_dft use_dft_loss use_asft_loss use_eaft use_eaft_loss liger_use_token_scaling",
        "loss that weights tokens (DFT, ASFT, EAFT)",
    ),
    Unsupported("average_tokens_across_devices", "per-device averaging of the loss", allowed=_TRUE),
    Unsupported("kd_trainer", "distillation"),
    Unsupported("reward_model process_reward_model", "reward models", "Use DPO, or GRPO with reward functions"),
    Unsupported(
        "loss_type dpo_loss_type",
        "loss other than cross-entropy for SFT and the sigmoid loss for DPO",
        allowed=("nll", "chunked_nll", "kto", "sigmoid", "['sigmoid']"),
    ),
    Unsupported("loss_weights dpo_loss_weights", "mixtures of DPO losses", allowed=("['1.0']", "['1']", "[1.0]")),
    Unsupported("pref_ftx rpo_alpha pref_bco_weight", "SFT or BCO term in DPO or KTO", "Remove the key, or use ORPO"),
    Unsupported("use_weighting dpo_use_weighting", "weighted DPO (WPO)"),
    Unsupported("dpo_norm_loss", "DPO that is normalized by length", "Remove the key, or use SimPO"),
    Unsupported("ld_alpha dpo_ld_alpha", "LD-DPO", allowed=("1",)),
    Unsupported("f_divergence_type", "DPO divergence other than the reverse KL", allowed=("reverse_kl",)),
    Unsupported("disable_dropout", "dropout under DPO, KTO or GRPO", allowed=_TRUE),
    Unsupported(
        "ref_model ref_model_adapters ref_model_quantization_bit sync_ref_model",
        "reference model other than the one that the run starts from",
    ),
]

_GRPO = [
    Unsupported("top_k", "top-k sampling", "Remove the key, or set top_p", (*OFF, "-1")),
    Unsupported("min_p", "min-p sampling", "Remove the key, or set top_p"),
    Unsupported("repetition_penalty", "repetition penalty", allowed=("1",)),
    Unsupported("generation_kwargs", "sampling options other than temperature, top_p and max_new_tokens"),
    Unsupported("vllm_guided_decoding_regex vllm_structured_outputs_regex", "guided decoding"),
    Unsupported("rollout_func max_tool_calling_iterations nemo_gym_enabled", "rollouts with tools or environments"),
    Unsupported("entropy_coef use_adaptive_entropy", "entropy bonus"),
    Unsupported("top_entropy_quantile", "masking of tokens by entropy", allowed=("1",)),
    Unsupported("delta off_policy_mask_threshold", "two-sided clipping or off-policy masking"),
    Unsupported("use_bias_correction_kl", "KL penalty without its importance weight", allowed=_TRUE),
    Unsupported("multi_objective_aggregation", "normalization by reward (GDPO)", allowed=("sum_then_normalize",)),
    Unsupported("replay_buffer_size", "replay buffer"),
    Unsupported("reroll_start_fraction", "resampling of prompts whose rewards are all equal", allowed=("1",)),
    Unsupported(
        "generation_batch_size steps_per_generation",
        "sampling for several steps ahead",
        "Remove the key to sample at each step",
    ),
]

_DATA = [
    Unsupported(
        "assistant_only_loss completion_only_loss",
        "way to turn this off",
        "Remove the key to train on the answers, and set train_on_inputs to add the prompts",
        _TRUE,
    ),
    Unsupported("mask_history", "switch for training on the last answer only", "Give the earlier ones weight: 0"),
    Unsupported("role_boundaries tool_format", "format other than the chat template's", "Give another chat_template"),
    Unsupported("mix_strategy", "interleaving of sources", "Remove the key to join and shuffle them", ("concat",)),
    Unsupported("interleave_probs", "weights for sources", "Remove the key to join and shuffle them"),
    Unsupported("shuffle_before_merging_datasets", "shuffling within each source", "Remove the key to shuffle all"),
    Unsupported(
        "train_sampling_strategy", "support for this sampling strategy", "See shuffle", ("random", "group_by_length")
    ),
    Unsupported("dataset_shard_num dataset_shard_idx", "shards of a data set", "Use a split such as train[:10%]"),
    Unsupported("min_sample_len", "filter for short rows", allowed=("0", "1", "2")),
    Unsupported("truncation_mode", "truncation from the left", allowed=("keep_start",)),
    Unsupported("dataloader_drop_last", "dropping of an epoch's last, smaller batch"),
    Unsupported("ignore_data_skip", "option to restart the data when resuming"),
    Unsupported("dataset_kwargs", "options for TRL's preprocessing"),
]

_RUNS = [
    Unsupported("do_train", "evaluation-only runs", "Use `lorafleet eval` or `lorafleet generate`", _TRUE),
    Unsupported(
        "do_predict", "predictions as part of a run", "Remove the key, and use `lorafleet generate --data` after it"
    ),
    Unsupported("trainer_cls", "custom trainer classes", "Write your loop with the library"),
    Unsupported(
        """peft_config train_dataset model_class init_config kernel_config quant_config dist_config optim_config
        lr_scheduler_config sample_backend batching_strategy batching_workers enable_activation_checkpointing""",
        "reader for LLaMA-Factory's v1 configs",
        "Write its values as flat keys, which --help lists",
    ),
]

UNSUPPORTED = {
    key: entry
    for group in (_ADAPTERS, _MODELS, _QUANTIZATION, _OPTIMIZERS, _LOSSES, _GRPO, _DATA, _RUNS)
    for entry in group
    for key in entry.keys.split()
}

# Values of Axolotl's `rl`, and of LLaMA-Factory's `stage` and `pref_loss`.
UNSUPPORTED_OBJECTIVES = {
    "rm": "training of reward models",
    "ppo": "PPO",
    "ipo": "IPO loss",
    "hinge": "hinge loss",
    "kto_pair": "paired KTO loss",
    "gdpo": "normalization by reward (GDPO)",
    "ebft": "energy-based fine-tuning (EBFT)",
}
