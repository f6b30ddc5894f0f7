"""A tiny random model of any type that transformers knows, made by shrinking the type's default config."""

import re

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.models.auto import modeling_auto

from tests.support import tiny

MODEL_TYPES = sorted(
    {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    }
)
POSITIONS = 36
_HIDDEN = 32
_HEADS = 2
_HEAD_DIM = _HIDDEN // _HEADS
_LARGEST_TENSOR = 1 << 21
_LAYER_COUNTS = r"(num_|n_)(hidden_|decoder_|encoder_)?(layers?|blocks)|(en|de)coder_layers|depth|decoder_num_layers"
# The most that a field may be. The first pattern that matches its name counts. Windows, chunks and choices of keys
# are shorter than the tests' rows.
_LIMITS = {
    r".*vocab_size.*|.*_vocab": tiny.VOCAB,
    r"(original_)?max_(position_embeddings|seq_len|\w+_positions)|n_positions|n_ctx|context_length": POSITIONS,
    r"(sliding_|attention_|keep_)?window(_size)?|local_attention|attention_chunk_size": 5,
    r"(mamba_)?chunk_size|index_topk|indexer_budget": 4,
    r"index_(num_\w+_tokens|pool_size|kpool|block_size|compression)": 4,
    r"num_(experts_per_tok(en)?|selected_experts)|moe_(top)?_?k|top_k_experts|index_topk_blocks|zero_expert_num": 2,
    r".*num_(local_|routed_)?experts|n_routed_experts": 4,
    r"n_groups?|topk_group|num_expert_group|o_groups|first_k_dense_replace|num_dense_layers|max_window_layers": 1,
    # With few heads, the keys' scores would often tie at zero, and which are then chosen depends on the row's length.
    r"index(er)?_n_heads": 16,
    r"mamba_(n|num)_heads": 2 * _HEADS,
    r".*heads|n_head|num_query_groups|heads_per_ngram": _HEADS,
    r"rotary_dim": _HEAD_DIM // 2,
    r"qk_head_dim": 2 * _HEAD_DIM,
    r".*head_?(dim|size)|.*d_head|dim_head|d_kv|kv_channels": _HEAD_DIM,
    r".*state_size|mamba_d_state|.*_rank|hc_sinkhorn_iters|split_ngram_parts": 4,
    r"mamba_d_ssm": 2 * _HIDDEN,
    r".*(intermediate|ffn|mlp|feed_forward)_\w*(size|dim)\w*|d_ff|dff|dim_ff|d_inner": 48,
    r".*(hidden|embed|embedding|proj|projection|output|input|out)_(size|dim|channels)\w*": _HIDDEN,
    r"d_model|n_embd": _HIDDEN,
    r".*(width|_dim)|dim|hc_lowrank|.*multiple_of|.*channels?|upsample_groups": _HIDDEN,
    r"codebook_size|num_embeddings|num_filters|num_quantizers|num_codebooks|latent_query_num": 4,
    r"depths|num_res_blocks|vision_feature_layer": 1,
    r"attn_layer_period|layer_group_size|full_attention_interval": 2,
    r"attn_layer_offset": 1,
}
# Many defaults leave these unset, although the model needs them.
_IF_UNSET = {
    "head_dim": _HEAD_DIM,
    "num_key_value_heads": _HEADS,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": _HEAD_DIM,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_MROPE = {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]}}
_SHARED_KV = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
_GEMMA_4 = _SHARED_KV | {"per_layer_config": {"1": {"head_dim": 32}, "3": {"head_dim": 32}}}
_OMNI = {"vision_start_token_id": tiny.VOCAB - 1}
_ZAMBA = {
    "num_hidden_layers": 3,
    "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
    "attention_hidden_size": 2 * _HIDDEN,
    "attention_head_dim": 2 * _HEAD_DIM,
}
# What no general rule gets right, by the type of the config or of a config within it.
_BY_TYPE = {
    "apertus1p5": {"image_token_offset": 280, "audio_token_offset": 284},
    "chameleon": {"vocabulary_map": {"<image>": tiny.VOCAB - 1}},
    "codegen": {"n_head": 4},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 48},
    "dory": {"layer_types": None, "n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1},
    "dots3_note_text": {"per_layer_config": {"2": {"head_dim": 2 * _HEAD_DIM}}},
    "emu3": {"vocabulary_map": {"<image>": tiny.VOCAB - 1}},
    "falcon_h1": {"mamba_d_head": _HEAD_DIM},
    "fun_asr_nano": {"adaptor_config": {"hidden_size": _HIDDEN, "intermediate_size": _HIDDEN // 4}},
    "gemma3n_text": _SHARED_KV | {"intermediate_size": [48] * 4, "activation_sparsity_pattern": [0.95, 0.0] * 2},
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": _GEMMA_4,
    "glm4v_moe_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/1",
        "spatial_target_layers": [1],
        "vision_config": {"model_type": "clip_vision_model", "hidden_size": 64, "num_attention_heads": 1},
    },
    "hy_v4_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]}},
    "hrm_text": {"num_layers_per_stack": 1},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0], "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 2 * _HEADS},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "mistral4": {"head_dim": 2 * _HEAD_DIM},
    "qwen2_5_omni_thinker": _OMNI,
    "qwen3_omni_moe_thinker": _OMNI,
    "qwen3_omni_moe": {"enable_audio_output": False},
    "reformer": {"axial_pos_shape": [6, 6], "axial_pos_embds_dim": [16, 16]},
    "step3p5": {"sliding_window": 5},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"hybrid_layer_ids": [0, 2], "mamba_headdim": 2 * _HEAD_DIM},
    **dict.fromkeys(["cosmos3_edge_text", "ernie4_5_vl_moe_text", "glm4v_text", "glm_ocr_text"], _MROPE),
    **dict.fromkeys(["hunyuan_vl_text", "paddleocr_vl_text", "qwen2_5_omni_text"], _MROPE),
    **dict.fromkeys(["qwen2_5_vl_text", "qwen2_vl_text"], _MROPE),
}


def tiny_config(model_type, **fields):
    default = transformers.AutoConfig.for_model(model_type)
    shrunk = _shrunk(default.to_dict())
    if "is_decoder" in shrunk:
        shrunk["is_decoder"] = True
    return type(default).from_dict(shrunk | fields)


def tiny_model(config):
    def refuse_if_large(_, name, parameter):
        if parameter is not None and parameter.numel() > _LARGEST_TENSOR:
            raise ValueError(f"{name} is {list(parameter.shape)}, which is not tiny")

    # A checkpoint with towers is published as its wrapper, whatever class AutoModelForCausalLM gives for it.
    model_class = transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        model_class = transformers.AutoModelForImageClassification
    elif type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        model_class = transformers.AutoModelForImageTextToText
    elif type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        model_class = transformers.AutoModelForMultimodalLM
    torch.manual_seed(0)
    with register_module_parameter_registration_hook(refuse_if_large):
        model = model_class.from_config(config, dtype=torch.float32, attn_implementation="eager")
    # Small matrices, and tensors that start at zero or one, would hide what a model does with them.
    for parameter in model.parameters():
        spread = 0.1 if parameter.ndim < 2 else 0.5 * parameter.shape[-1] ** -0.5
        parameter.data += spread * torch.randn_like(parameter)
    return model.eval()


def _shrunk(fields):
    fields = _with_few_layers(fields)
    shrunk = {name: _shrunk_value(name, value) for name, value in fields.items()}
    return shrunk | _BY_TYPE.get(fields.get("model_type"), {})


def _shrunk_value(name, value):
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return _shrunk(value)
    if value is None:
        return _IF_UNSET.get(name)
    if isinstance(value, list | tuple):
        return type(value)(_shrunk_value(name, item) for item in value)
    if type(value) is not int:
        return value
    if re.search(r"token_(id|index)$", name):
        # The rows' tokens lie between the ids for text and those for images or audio.
        is_for_text = re.match("bos|eos|pad", name)
        return min(value, 1) if is_for_text else tiny.VOCAB - 1 - value % 16
    limits = (limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name))
    return min(value, next(limits, value))


def _with_few_layers(fields):
    """Keeps the first layer of each kind that the config lists, and at least two."""
    counts = {name: value for name, value in fields.items() if re.fullmatch(_LAYER_COUNTS, name) and type(value) is int}
    if not counts:
        return fields
    layers = max(counts.values())
    by_layer = {
        name: value for name, value in fields.items() if isinstance(value, list | tuple) and len(value) == layers
    }
    kinds = [[value[layer] for name, value in by_layer.items() if "type" in name] for layer in range(layers)]
    kept = {kinds.index(kind) for kind in kinds}
    for layer in range(layers):
        if len(kept) < 2:
            kept.add(layer)
    kept = sorted(kept)
    fields = fields | {name: min(count, len(kept)) for name, count in counts.items()}
    fields |= {name: [value[layer] for layer in kept] for name, value in by_layer.items()}
    if fields.get("per_layer_config"):
        differences = {int(layer): value for layer, value in fields["per_layer_config"].items()}
        fields["per_layer_config"] = {str(new): differences[old] for new, old in enumerate(kept) if old in differences}
    return fields
