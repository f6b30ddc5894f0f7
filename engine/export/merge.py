"""Base plus adapter as a plain Hugging Face model, written a shard at a time."""

import ctypes
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from engine.config.result_settings import MergeSettings
from engine.errors import InputError
from engine.export.merged_weights import LazyTensor, MergedWeights
from engine.export.result import TrainedAdapter
from engine.export.staging import staging_folder
from engine.hardware.profile import DTYPES, dtype_name
from engine.model.definition import ModelDefinition
from engine.reporting.model_card import merged_card
from engine.runs.folder import MODEL_CARD_FILE
from engine.text import write_json
from engine.weights.files import save_tensors
from engine.weights.formats import FORMATS

log = logging.getLogger(__name__)

_LIBC = ctypes.CDLL(None)  # glibc, which the wheels of torch and Triton need too
_LARGEST_SHARD = 2 << 30
_STAGING = ".partial-merge"
# Saving the config and the tokenizer does not write these. llama.cpp converts some models only with tokenizer.model,
# and the others belong to a multimodal model's processor.
_COPIED_FILES = (
    "tokenizer.model",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "audio_tokenizer_config.json",
)


def merge(folder: Path, out: Path, settings: MergeSettings) -> None:
    """`out` appears whole or not at all."""
    if out.exists() and (not out.is_dir() or set(os.listdir(out)) - {_STAGING}):
        raise InputError(f"{out} exists already. Choose a new or empty folder.")
    result = TrainedAdapter.open(folder, settings)
    dtype = DTYPES.get(settings.dtype) or _stored_dtype(result.definition)
    weights = MergedWeights(result, dtype, convert_all=settings.dtype != "auto")
    with _staged(out) as partial:
        write_weights(partial, weights)
        write_settings(partial, result, weights)
        card = merged_card(result.folder, result.definition, f"{folder.resolve().name}, merged")
        (partial / MODEL_CARD_FILE).write_text(card, encoding="utf-8")
    quantize = result.definition.quantize
    decoded = "" if quantize == "none" else f" The base weights were dequantized from {FORMATS[quantize].label}."
    log.info("Wrote the merged model to %s in %s.%s", out, dtype_name(dtype), decoded)


def _stored_dtype(definition: ModelDefinition) -> torch.dtype:
    """Some multimodal configs have it only in their text config, and those of MXFP4 models often lack it."""
    dtype = definition.config.dtype or definition.config.get_text_config().dtype
    if dtype in DTYPES.values():
        return dtype
    return torch.bfloat16 if definition.quantize == "mxfp4" else torch.float32


@contextmanager
def _staged(given: Path) -> Iterator[Path]:
    """A folder to write in, whose files then become those of the given one."""
    out = given.resolve()
    # A folder that exists may be a mount point or a shell's working directory, so it is filled and not replaced.
    exists = out.exists()
    staging = out / _STAGING if exists else out.with_name(f"{_STAGING}-{out.name}")
    with staging_folder(staging, "merge", given) as partial:
        yield partial
        if not exists:
            partial.rename(out)
            return
        # config.json moves last, as nothing loads a folder without it.
        for name in sorted(os.listdir(partial), key=lambda name: name == "config.json"):
            (partial / name).rename(out / name)


def write_weights(folder: Path, weights: MergedWeights, without: tuple[str, ...] = ()) -> None:
    """Tensors whose keys start with one of `without` are left out."""
    largest_in_base = max(file.path.stat().st_size for file in set(weights.base.files.values()))
    most_values = min(largest_in_base, _LARGEST_SHARD) // weights.dtype.itemsize
    tensors = (tensor for tensor in weights.tensors() if not tensor.key.startswith(without))
    shards = _split_into_shards(tensors, most_values)
    if len(shards) == 1:
        _write_shard(folder / "model.safetensors", shards[0])
        return
    total_bytes = 0
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        total_bytes += _write_shard(folder / name, shard)
        weight_map |= {tensor.key: name for tensor in shard}
        log.info("Finished shard %d of %d.", number, len(shards))
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    write_json(folder / "model.safetensors.index.json", index)


def _split_into_shards(tensors: Iterable[LazyTensor], most_values: int) -> list[list[LazyTensor]]:
    """A tensor that is larger than a shard gets one of its own."""
    shards: list[list[LazyTensor]] = []
    room = 0
    for tensor in tensors:
        if not shards or tensor.numel > room:
            shards.append([])
            room = most_values
        shards[-1].append(tensor)
        room -= tensor.numel
    return shards


def _write_shard(path: Path, shard: list[LazyTensor]) -> int:
    """Returns the bytes of its tensors."""
    tensors = {}
    for tensor in shard:
        tensors[tensor.key] = tensor.make().contiguous()
        # Gaps between the tensors that malloc keeps and cannot reuse would take up to a shard's memory again.
        _LIBC.malloc_trim(0)
    save_tensors(tensors, path)
    return sum(tensor.nbytes for tensor in tensors.values())


def write_settings(folder: Path, result: TrainedAdapter, weights: MergedWeights) -> None:
    """All files of the merged model but its weights and its model card."""
    source = result.definition.source.folder
    weights.config().save_pretrained(folder)
    write_json(folder / "generation_config.json", result.generation_config())
    for name in _COPIED_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, folder / name)
    result.tokenizer.save_pretrained(folder)
