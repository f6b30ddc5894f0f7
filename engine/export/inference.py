"""What `generate` and `eval` run: an adapter on its base, or a model alone."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from engine.adapters.peft_files import CONFIG_FILE
from engine.chat.choice import set_default_system
from engine.config.result_settings import InferenceSettings
from engine.config.schema import ModelSettings, check
from engine.data.example import Example
from engine.errors import InputError
from engine.export.result import TrainedAdapter, warn_of_unused_revision
from engine.hardware.profile import GpuProfile, choose_dtype
from engine.model.definition import ModelDefinition
from engine.parallel.ranks import join
from engine.runs import checkpoints
from engine.training.load import load_for_inference
from engine.training.model import Model
from engine.weights.prequantized.config import as_quantize_key

log = logging.getLogger(__name__)

# The plan has room for answers of this length at most. Longer ones use whatever memory is spare.
_PLANNED_NEW_TOKENS = 2048


@dataclass(frozen=True)
class RunOrModel:
    """Opening one reads no weights, so that bad input is refused before the long load."""

    definition: ModelDefinition
    result: TrainedAdapter | None  # None for a base or a merged model
    settings: InferenceSettings

    @classmethod
    def open(cls, name: str, settings: InferenceSettings) -> "RunOrModel":
        folder = Path(name).expanduser()
        if _is_model(folder):
            opened = cls(_definition_of_model(name, settings), None, settings)
            warn_of_unused_revision(settings, opened.definition)
        else:
            result = TrainedAdapter.open(folder, settings)
            opened = cls(result.definition, result, settings)
            if os.path.exists(folder / "config.json") and (folder / CONFIG_FILE).exists():
                log.warning("%s has a config.json too, but the adapter in it is used, on its base model.", folder)
        # Prompts get the system prompt as a message, so that a flag can replace or remove it.
        set_default_system(opened.tokenizer, None)
        return opened

    @property
    def tokenizer(self) -> Any:
        return self.definition.tokenizer

    def check_prompt(self, ids: list[int], place: str) -> None:
        positions = self.definition.spec.positions
        if not ids or (positions and len(ids) >= positions):
            raise InputError(f"{place} has {len(ids)} tokens, which this model cannot continue. Change its length.")
        Example(ids, place=place).check_vocabulary(self.definition.spec.vocab)

    def load(self, longest_prompt: int, max_new_tokens: int, longest_row: int = 0) -> Model:
        """Every rank calls it. `longest_row` is that of the rows whose loss is wanted."""
        ranks = join()
        if self.result:
            ranks.per_node_first(self.result.open_weights)
        gpus = ranks.gather(GpuProfile.detect(ranks.device))
        values = self.settings.model_dump(include={"parallel", "gpu_memory"}) | {
            "model": self.definition.source.name,
            "revision": self.definition.source.revision,
            "init_adapter": self.result.folder if self.result else None,
            "quantize": self._quantize(gpus),
            "dtype": self._dtype(gpus),
            "max_length": max(longest_prompt + min(max_new_tokens, _PLANNED_NEW_TOKENS), longest_row),
        }
        with prints_on_stderr():
            return load_for_inference(check(ModelSettings, values))

    def _quantize(self, gpus: list[GpuProfile]) -> str | None:
        if self.definition.quantize == "fp8" and not all(gpu.fp8 for gpu in gpus):
            # Experts are most of a model, and might not fit in 16 bits.
            instead = "int8" if self.definition.spec.has_experts else "none"
            log.info("quantize: fp8 needs an RTX 40, H100 or newer, so the model is loaded with quantize: %s.", instead)
            return instead
        return as_quantize_key(self.definition.quantize)

    def _dtype(self, gpus: list[GpuProfile]) -> str:
        """An adapter that was trained in fp32 is not run in fp16 by default, since the model may overflow it."""
        was_fp32 = self.result is not None and self.result.dtype == torch.float32
        if self.settings.dtype == "auto" and was_fp32 and choose_dtype("auto", gpus) == torch.float16:
            return "fp32"
        return self.settings.dtype


@contextmanager
def as_base(model: Model) -> Iterator[None]:
    """Inside, the adapters add nothing, and the embedding rows that were trained have the base's values again."""
    decoder = model.decoder
    spec = model.definition.spec
    vocabulary = model.definition.vocabulary
    trained_rows = model.adapters.rows
    try:
        for module in spec.embedding_owners:
            if (rows := trained_rows.get(vocabulary.rows_name(module))) is not None:
                frozen = decoder.base.read(decoder.base.find_embedding(spec, module, vocabulary.stored))
                rows.copy_(vocabulary.initial_values(frozen, keep_below=0))
        with model.adapters_disabled():
            yield
    finally:
        model.trainable.refresh_rows()


@contextmanager
def prints_on_stderr() -> Iterator[None]:
    """Keeps stdout for the result, whatever a library, a reward function or a program that it starts may print."""
    sys.stdout.flush()
    with open(os.dup(1), "w") as original, redirect_stdout(sys.stderr):
        os.dup2(2, 1)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 1)


def _is_model(folder: Path) -> bool:
    """Any name that is not a folder is taken for a model on the Hub."""
    if not os.path.isdir(folder):
        return True
    has_adapter = (folder / CONFIG_FILE).exists() or checkpoints.listed(folder)
    return (folder / "config.json").exists() and not has_adapter


def _definition_of_model(name: str, settings: InferenceSettings) -> ModelDefinition:
    if settings.model:
        raise InputError(f"--model names an adapter's base model, but {name} has no adapter. Check the path.")
    quantize = None if settings.quantize == "auto" else settings.quantize
    values = {"model": name, "revision": settings.revision, "quantize": quantize}
    try:
        return ModelDefinition.from_settings(check(ModelSettings, values))
    except InputError as error:
        remedy = f"fetch it with `hf download {name} --local-dir FOLDER`, and give that folder"
        raise InputError(str(error).removeprefix("model ").replace("give it as init_adapter", remedy)) from None
