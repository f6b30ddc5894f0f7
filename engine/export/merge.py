"""Base plus adapter as a plain Hugging Face model, written a shard at a time."""

import copy
import json
import logging
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from engine.config.schema import MergeSettings
from engine.errors import InputError, first_line
from engine.export.merged_weights import Entry, MergedWeights
from engine.export.result import Result
from engine.hardware.profile import DTYPES, dtype_name
from engine.runs.checkpoints import is_write_error
from engine.runs.folder import locked
from engine.weights.files import save_tensors

log = logging.getLogger(__name__)

_LARGEST_SHARD = 2 << 30
_STAGING = ".partial-merge"
# transformers does not write these. llama.cpp converts some families only with tokenizer.model.
_COPIED_FILES = (
    "tokenizer.model",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)


def merge(folder: Path, out: Path, settings: MergeSettings) -> None:
    """`out` appears whole or not at all."""
    if out.exists() and (not out.is_dir() or set(os.listdir(out)) - {_STAGING}):
        raise InputError(f"{out} exists already. Choose a new or empty folder.")
    result = Result.open(folder, settings)
    stored = result.definition.config.dtype
    dtype = DTYPES.get(settings.dtype) or (stored if stored in DTYPES.values() else torch.float32)
    weights = MergedWeights(result, dtype, convert_all=settings.dtype != "auto")
    try:
        with _staged(out.resolve()) as partial:
            _write_weights(partial, weights)
            _write_settings(partial, result, weights)
    except Exception as error:
        if not is_write_error(error):
            raise
        raise InputError(
            f"{out} cannot be written ({first_line(error)}). Free some space, or choose another."
        ) from None
    base = "" if (stored := result.definition.quantize) == "none" else f" decoded from {stored.replace('nf4', 'NF4')},"
    log.info("Merged into the base,%s in %s: %s", base, dtype_name(dtype), out)


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A folder to write in. Its name is fixed, so that the next merge removes what a killed one has left."""
    # A folder that exists may be a mount point or a shell's own, so it is filled and not replaced.
    exists = out.exists()
    staging = out / _STAGING if exists else out.with_name(f"{_STAGING}-{out.name}")
    partial = staging / "model"
    with locked(staging, "merge"):
        try:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            yield partial
            if not exists:
                partial.rename(out)
                return
            # Without config.json, nothing loads it.
            for name in sorted(os.listdir(partial), key=lambda name: name == "config.json"):
                (partial / name).rename(out / name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _write_weights(folder: Path, weights: MergedWeights) -> None:
    limit = min(max(file.path.stat().st_size for file in weights.checkpoint.files.values()), _LARGEST_SHARD)
    shards: list[list[Entry]] = []
    size, total, index = math.inf, 0, dict[str, str]()
    for entry in weights.entries():
        if (size := size + entry.values * weights.dtype.itemsize) > limit:
            shards.append([])
            size = entry.values * weights.dtype.itemsize
        shards[-1].append(entry)
    for number, shard in enumerate(shards, start=1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        tensors = {entry.key: entry.make().contiguous() for entry in shard}
        save_tensors(tensors, folder / name)
        total, index = total + sum(tensor.nbytes for tensor in tensors.values()), index | dict.fromkeys(tensors, name)
        del tensors
        log.info("Wrote %s", name)
    if len(shards) > 1:
        _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": index})


def _write_settings(folder: Path, result: Result, weights: MergedWeights) -> None:
    config, source = copy.deepcopy(result.definition.config), result.definition.source.folder
    config.get_text_config().vocab_size = result.definition.vocabulary.size
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
        each.dtype, each.tie_word_embeddings = weights.dtype, weights.tied
    config.save_pretrained(folder)
    _write_json(folder / "generation_config.json", result.generation_config())
    for name in _COPIED_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, folder / name)
    result.tokenizer.save_pretrained(folder)


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
