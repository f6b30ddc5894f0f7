"""Writes a model with random weights for the benchmark. Speed and memory do not depend on the values."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models

from engine.families.example import example_config
from engine.weights.files import save_tensors
from engine.weights.skeleton import build_skeleton

LAYERS = 8


def write_random_model(folder: Path, hidden: int, vocab: int) -> None:
    config = example_config(LAYERS, hidden, vocab)
    config.save_pretrained(folder)
    _write_weights(folder, config)
    one_token = Tokenizer(models.WordLevel({"<unk>": 0}, unk_token="<unk>"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=one_token).save_pretrained(folder)


def _write_weights(folder: Path, config: Any) -> None:
    """One file for each tensor, since a safetensors file cannot hold tensors that share their memory."""
    shapes = {name: parameter.shape for name, parameter in build_skeleton(config).named_parameters()}
    # Drawing is slower than writing, so all matrices share their values. The seed makes every node's the same.
    values = torch.empty(max(shape.numel() for shape in shapes.values()), dtype=torch.bfloat16, device="cpu")
    values.normal_(0, config.hidden_size**-0.5, generator=torch.Generator().manual_seed(0))
    file_names = {name: f"model-{number}.safetensors" for number, name in enumerate(shapes)}
    for name, shape in shapes.items():
        is_matrix = len(shape) > 1
        tensor = values[: shape.numel()].view(shape) if is_matrix else torch.ones(shape, dtype=values.dtype)
        save_tensors({name: tensor}, folder / file_names[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_names}))
