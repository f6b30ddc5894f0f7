"""Checkpoints with a real model's shape and random weights: speed and memory do not depend on the values."""

import argparse
import json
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
    "pythia-1.4b": {
        "model_type": "gpt_neox",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "vocab_size": 50304,
    },
}


def write_model(shape, folder, tokenizer):
    """Write a checkpoint of this shape, with one file per layer. A folder that is already complete is left alone."""
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    config = transformers.AutoConfig.for_model(**SHAPES[shape], dtype="bfloat16")
    skeleton = build_skeleton(config)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config.architectures = [type(skeleton).__name__]
    by_layer = {}
    for name, parameter in skeleton.named_parameters():
        if name not in skeleton.all_tied_weights_keys:
            layer_number = re.search(r"\.\d+\.", name)
            by_layer.setdefault(layer_number[0] if layer_number else "", {})[name] = parameter.shape
    files = list(by_layer.values())
    names = [f"model-{number:05}-of-{len(files):05}.safetensors" for number in range(1, len(files) + 1)]

    def write_file(number):
        generator = torch.Generator(device).manual_seed(number)
        tensors = {}
        for name, size in files[number].items():
            # Matrices are random, norms' weights are 1, and biases are 0.
            values = torch.full(size, 0.0 if "bias" in name else 1.0, dtype=torch.bfloat16, device=device)
            if len(size) > 1:
                values.normal_(0, 0.02, generator=generator)
            tensors[name] = values.cpu()
        save_file(tensors, folder / names[number], metadata={"format": "pt"})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_file, range(len(files))))
    index = {key: name for name, sizes in zip(names, files, strict=True) for key in sizes}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    tokenizer.save_pretrained(folder)
    config.save_pretrained(folder)
    return folder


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
