"""Checkpoints with a real model's shape and random weights.

Speed and memory do not depend on the values, except through a mixture's routing (see `_fill_for_routing`).
"""

import argparse
import copy
import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from benchmarks.random_experts import is_stack, random_stacks
from benchmarks.random_nf4 import NF4_CONFIG, random_nf4
from engine.weights.skeleton import build_skeleton

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WIDE = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
_LLAMA_3 = {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 131072, "rope_theta": 5e5, **_HEADS}
_QWEN_3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 32,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
# Of multimodal models these are the text models, so that no trainer holds a vision tower.
SHAPES = {
    "llama-3-8b": _LLAMA_3 | _WIDE,
    "llama-3-70b": {
        **_LLAMA_3,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
    },
    "llama-3.2-1b": {
        **_LLAMA_3,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "llama-7b": {
        "model_type": "llama",
        "vocab_size": 32000,
        **_WIDE,
        "intermediate_size": 11008,
        "num_attention_heads": 32,
    },
    "mistral-7b": {"model_type": "mistral", "vocab_size": 32000, "sliding_window": 4096, **_WIDE, **_HEADS},
    "qwen3-1.7b": {
        "model_type": "qwen3",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
    },
    "qwen3-32b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_hidden_layers": 64,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "gemma-2-2b": {"model_type": "gemma2", "vocab_size": 256000},
    "gemma-3-1b": {
        "model_type": "gemma3_text",
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
        "vocab_size": 262144,
    },
    "qwen3.5-4b": _QWEN_3_5 | {"hidden_size": 2560, "intermediate_size": 9216, "tie_word_embeddings": True},
    "qwen3.5-9b": _QWEN_3_5 | {"hidden_size": 4096, "intermediate_size": 12288},
    "gemma-4-e4b": {
        "model_type": "gemma4_text",
        "vocab_size": 262144,
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 42,
        "num_kv_shared_layers": 18,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "hidden_size_per_layer_input": 256,
        "sliding_window": 512,
        "final_logit_softcapping": 30.0,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "vocab_size": 201088, "num_hidden_layers": 24, "num_local_experts": 32},
    "pythia-1.4b": {
        "model_type": "gpt_neox",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "vocab_size": 50304,
    },
}
# The same widths with each kind of layer, for compiling a model's kernels in little memory.
_FEW_QWEN_LAYERS = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", "full_attention"]}
_FEW_GEMMA_LAYERS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
SHAPES |= {
    "qwen3.5-4b-few-layers": SHAPES["qwen3.5-4b"] | _FEW_QWEN_LAYERS,
    "qwen3.5-9b-few-layers": SHAPES["qwen3.5-9b"] | _FEW_QWEN_LAYERS,
    "gemma-4-e4b-few-layers": SHAPES["gemma-4-e4b"] | _FEW_GEMMA_LAYERS,
    "qwen3-30b-a3b-few-layers": SHAPES["qwen3-30b-a3b"] | {"num_hidden_layers": 2},
    "gpt-oss-20b-few-layers": SHAPES["gpt-oss-20b"] | {"num_hidden_layers": 2},
}
_MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
SHAPES |= {
    f"{name}-nf4": SHAPES[name] | {"quantization_config": NF4_CONFIG}
    for name in ("llama-3-8b", "llama-3-70b", "qwen3-32b")
}
# For trying a benchmark on the CPU.
SHAPES["tiny-nf4"] = SHAPES["llama-3-8b-nf4"] | {
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
}
SHAPES |= {
    "gpt-oss-20b-mxfp4": SHAPES["gpt-oss-20b"] | {"quantization_config": _MXFP4},
    "gpt-oss-20b-mxfp4-few-layers": SHAPES["gpt-oss-20b-few-layers"] | {"quantization_config": _MXFP4},
}
# Their norms multiply by 1 + weight, except DeltaNet's.
_NORMS_ADD_ONE = ("gemma2", "gemma3_text", "qwen3_5_text")
_MIXTURES = ("qwen3_moe", "gpt_oss")


def is_mixture(shape):
    return SHAPES[shape]["model_type"] in _MIXTURES


def write_model(shape, folder, tokenizer, layers=None):
    """Write a checkpoint of this shape, or of its first `layers`. A folder that is already complete is left alone."""
    if not (folder / "config.json").exists():
        depth = {"num_hidden_layers": layers} if layers else {}
        config = write_weights(SHAPES[shape] | depth, folder)
        tokenizer.save_pretrained(folder)
        config.save_pretrained(folder)
    return folder


def write_weights(fields, folder):
    """Write a file for each layer and for each other tensor, unless they are there. Returns the model's config.

    A mixture is written in torch's format, with one more file for all of its experts (see random_experts.py).
    A model in NF4 is one such file (see random_nf4.py).
    """
    config = transformers.AutoConfig.for_model(**copy.deepcopy(fields), dtype="bfloat16")
    skeleton = build_skeleton(config)
    config.architectures = [type(skeleton).__name__]
    is_nf4 = fields.get("quantization_config") == NF4_CONFIG
    has_views = is_nf4 or config.model_type in _MIXTURES
    stem = "pytorch_model" if has_views else "model"
    suffix = "bin" if has_views else "safetensors"
    index_path = folder / f"{stem}.{suffix}.index.json"
    if index_path.exists():
        return config
    folder.mkdir(parents=True, exist_ok=True)
    files = _sizes_by_file(skeleton)
    if is_nf4:
        files = [{name: size for sizes in files for name, size in sizes.items()}]

    def write_file(number):
        name = f"{stem}-{number + 1:05}-of-{len(files):05}.{suffix}"
        tensors = _random_tensors(files[number], config, seed=number)
        if has_views:
            torch.save(tensors, folder / name)
        else:
            save_file(tensors, folder / name, metadata={"format": "pt"})
        return dict.fromkeys(tensors, name)

    with ThreadPoolExecutor(4) as pool:
        index = {key: name for part in pool.map(write_file, range(len(files))) for key, name in part.items()}
    index_path.write_text(json.dumps({"metadata": {}, "weight_map": index}))
    return config


def _sizes_by_file(skeleton):
    by_file = {}
    for name, tensor in skeleton.state_dict().items():
        if name in skeleton.all_tied_weights_keys:
            continue
        file = name
        if is_stack(name):
            file = "experts"
        elif layer_number := re.search(r"\.\d+\.", name):
            file = layer_number[0]
        by_file.setdefault(file, {})[name] = tensor.shape
    return list(by_file.values())


def _random_tensors(sizes, config, seed):
    generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(seed)
    if all(map(is_stack, sizes)):
        return random_stacks(sizes, hasattr(config, "quantization_config"), generator)
    fill = _fill_for_routing if config.model_type in _MIXTURES else _fill

    def random_tensor(name, size):
        values = torch.empty(size, dtype=torch.bfloat16, device=generator.device)
        return fill(values, name, config.model_type, generator)

    if getattr(config, "quantization_config", None) == NF4_CONFIG:
        return random_nf4(sizes, random_tensor)
    return {name: random_tensor(name, size).cpu() for name, size in sizes.items()}


def _fill_for_routing(values, name, model_type, generator):
    """Values with which every layer routes unevenly, but to most of its experts."""
    if name.endswith("embed_tokens.weight"):
        # Random attention makes the tokens more alike in each layer, until all choose the same experts. Large
        # embeddings keep them apart.
        return values.normal_(0, 8, generator=generator)
    _fill(values, name, model_type, generator)
    if name.endswith(("mlp.gate.weight", "mlp.router.weight")):
        # An expert whose row is longer is chosen more often.
        values *= torch.empty_like(values[:, :1]).log_normal_(0, 0.3, generator=generator)
    return values


def _fill(values, name, model_type, generator):
    """Values of a trained model's size, so that activations and gradients are too."""
    if name.endswith("conv1d.weight"):
        return values.uniform_(-0.5, 0.5, generator=generator)
    if values.ndim > 1:
        return values.normal_(0, 0.02, generator=generator)
    # With these two, some of DeltaNet's heads forget within a few tokens, and others keep a thousand.
    if name.endswith("A_log"):
        return values.uniform_(0, math.log(8), generator=generator)
    if name.endswith("dt_bias"):
        return values.uniform_(-8, -2, generator=generator)
    if name.endswith("layer_scalar"):
        return values.uniform_(0.5, 1, generator=generator)
    if name.endswith("k_norm.weight") and model_type == "gemma4_text":
        # Nothing else scales this model's attention scores.
        return values.fill_(len(values) ** -0.5)
    adds_one = model_type in _NORMS_ADD_ONE and "linear_attn" not in name
    return values.fill_(0 if "bias" in name or adds_one else 1)


def add_model_arguments(parser, with_shape=True):
    if with_shape:
        parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--models", type=Path, default=Path("outputs/shapes"), help="where the checkpoint is kept")
    parser.add_argument("--tokenizer", default=SMALL_MODEL, help="any tokenizer; the token ids are random")


def model_from(arguments):
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.tokenizer)
    return write_model(arguments.shape, arguments.models / arguments.shape, tokenizer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    print(model_from(parser.parse_args()))
