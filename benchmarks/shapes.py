"""Checkpoints with a real model's shape and random weights: speed and memory do not depend on the values."""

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
}
# Their norms multiply by 1 + weight, except DeltaNet's.
_NORMS_ADD_ONE = ("gemma2", "gemma3_text", "qwen3_5_text")
_INDEX = "model.safetensors.index.json"


def write_model(shape, folder, tokenizer):
    """Write a checkpoint of this shape. A folder that is already complete is left alone."""
    if not (folder / "config.json").exists():
        config = write_weights(SHAPES[shape], folder)
        tokenizer.save_pretrained(folder)
        config.save_pretrained(folder)
    return folder


def write_weights(fields, folder):
    """Write a file for each layer and for each other tensor, unless they are there. Returns the model's config."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(fields), dtype="bfloat16")
    skeleton = build_skeleton(config)
    config.architectures = [type(skeleton).__name__]
    if (folder / _INDEX).exists():
        return config
    folder.mkdir(parents=True, exist_ok=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    by_file = {}
    for name, tensor in skeleton.state_dict().items():
        if name not in skeleton.all_tied_weights_keys:
            layer_number = re.search(r"\.\d+\.", name)
            by_file.setdefault(layer_number[0] if layer_number else name, {})[name] = tensor.shape
    files = list(by_file.values())
    names = [f"model-{number:05}-of-{len(files):05}.safetensors" for number in range(1, len(files) + 1)]

    def write_file(number):
        generator = torch.Generator(device).manual_seed(number)
        tensors = {}
        for name, size in files[number].items():
            values = torch.empty(size, dtype=torch.bfloat16, device=device)
            tensors[name] = _fill(values, name, config.model_type, generator).cpu()
        save_file(tensors, folder / names[number], metadata={"format": "pt"})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_file, range(len(files))))
    index = {key: name for name, sizes in zip(names, files, strict=True) for key in sizes}
    (folder / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": index}))
    return config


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
