"""Fingerprints that tell whether a checkpoint belongs to this run. They go by contents, since files may move."""

import hashlib
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from engine.adapters.targets import parameter_names
from engine.data.example import digest_of
from engine.data.packing import Group, rows_of
from engine.errors import InputError
from engine.model.definition import ModelDefinition
from engine.runs.checkpoints import Saved, digest
from engine.text import read_json_object
from engine.weights.files import TensorFile, weight_paths

# `of_tensors` reads the first values of some tensors.
_SAMPLED_TENSORS = 256
_SAMPLED_VALUES = 64
# `of_weights` reads evenly spaced slices of every tensor.
_FINGERPRINT_VALUES = 1 << 25  # over all tensors
_SLICE_VALUES = 4096
_IGNORED_CONFIG_KEYS = {"transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache"}
_OPTIONAL = ("weights", "dpo_reference")  # older checkpoints lack these
# Older checkpoints lack these too, but their values are known.
_IN_OLDER_RUNS: dict[str, Any] = {
    "lora_target_parameters": "none",
    "lora_patterns": None,
    "num_iterations": 1,
    "router_aux_loss_coef": None,
    "simpo_sft_weight": 0.0,
    "loraplus_lr_ratio": None,
    "loraplus_lr_embedding": 1e-6,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
}
# The fields that hold a hash, and what to say if it differs.
_DIGESTS = {
    "model": "model: its weights differ",
    "weights": "model: its weights differ",
    "model_config": "model: its config.json differs",
    "lora_target_modules": "lora_target_modules: different modules have adapters",
    "lora_patterns": "some adapters have a different rank or alpha, as rank_pattern and alpha_pattern give them",
    "add_tokens": "add_tokens: the tokens differ",
    "init_adapter": "init_adapter: it is a different adapter",
    "data": "data: its tokens differ, or what else is read of the rows, through the file, val_size, max_length, "
    "the tokenizer or the template, or system_prompt, prompt_format or answer_format",
}


def of_adapter(definition: ModelDefinition) -> dict[str, Any]:
    """The part of the fingerprint that can be made without reading any weights."""
    lora = definition.lora
    vocabulary = definition.vocabulary
    config = read_json_object(definition.source.folder / "config.json")
    if vocabulary.all_trained:
        train_embeddings = "all"
    elif len(vocabulary.trained) > len(vocabulary.unlearned):
        train_embeddings = "new"
    else:
        train_embeddings = "none"
    sizes = {target: (lora.rank_of(target), float(lora.alpha_of(target))) for target in definition.modules}
    unusual = {target: size for target, size in sizes.items() if size != (lora.r, lora.alpha)}
    return {
        "model_config": digest({key: value for key, value in config.items() if key not in _IGNORED_CONFIG_KEYS}),
        "quantize": definition.quantize,
        "lora_r": lora.r,
        "lora_alpha": lora.alpha,
        "use_rslora": lora.use_rslora,
        "lora_target_modules": digest(sorted(set(definition.modules) - definition.spec.parameter_targets.keys())),
        "lora_target_parameters": ", ".join(sorted(parameter_names(definition.spec, definition.modules))) or "none",
        "lora_patterns": digest(unusual) if unusual else None,
        "add_tokens": digest(definition.tokenizer.convert_ids_to_tokens(list(vocabulary.new))),
        "train_embeddings": train_embeddings,
        "router_aux_loss_coef": definition.balancing_override,
    }


def of_weights(files: Iterable[TensorFile]) -> str:
    """A hash of slices of every tensor, whichever files they are in. Hashing all values would take minutes."""
    files = list(files)
    slices = max(_FINGERPRINT_VALUES // _SLICE_VALUES // sum(len(file.shapes) for file in files), 2)
    hashes = {}
    for name, tensor in (item for file in files for item in file.tensors()):
        values = tensor.flatten()
        if len(values) > slices * _SLICE_VALUES:
            last = len(values) - _SLICE_VALUES
            starts = (last * index // (slices - 1) for index in range(slices))
            values = torch.cat([values[start : start + _SLICE_VALUES] for start in starts])
        hashes[name] = hashlib.sha256(values.detach().float().numpy().tobytes()).hexdigest()
    return digest(hashes)


def weight_files(definition: ModelDefinition) -> list[TensorFile]:
    return [TensorFile(path) for path in weight_paths(definition.source.folder)]


def of_base(definition: ModelDefinition) -> dict[str, Any]:
    return {"model": of_tensors(weight_files(definition))}


def of_tensors(files: Iterable[TensorFile]) -> str:
    """A hash of the first values of some tensors. Every checkpoint has it, while older ones lack `of_weights`."""
    holders = {name: file for file in files for name in file.shapes}
    chosen = sorted(holders, key=lambda name: (zlib.crc32(name.encode()), name))[:_SAMPLED_TENSORS]
    samples: dict[str, list[float]] = {}
    for file in set(holders.values()):
        samples |= file.first_values([name for name in chosen if holders[name] is file], _SAMPLED_VALUES)
    return digest(samples)


def of_rows(groups: Iterable[Group]) -> str:
    return digest_of((row.input_ids, row.labels) for group in groups for row in rows_of(group))


def check_same(saved: Saved, section: str, ours: Mapping[str, Any], remedy: str) -> None:
    theirs = _IN_OLDER_RUNS | saved.record[section]
    ours = {key: value for key, value in ours.items() if key in theirs or key not in _OPTIONAL}
    if missing := [key for key in ours if key not in theirs]:
        raise InputError(f"{saved.folder} is a custom loop's, so its {missing[0]} is unknown. {remedy}")
    changes = dict.fromkeys(_describe(key, theirs[key], value) for key, value in ours.items() if theirs[key] != value)
    if changes:
        raise InputError(f"{saved.folder} is of a different run. {'; '.join(changes)}. {remedy}")


def _describe(key: str, before: Any, now: Any) -> str:
    change = _DIGESTS.get(key) or f"{key}: it was {before}, and is now {now}"
    if key == "router_aux_loss_coef":
        return change.replace("None", "as config.json says")
    if key == "lora_target_parameters":
        return f"{change}, counting those that short names such as down_proj in lora_target_modules mean"
    return change
