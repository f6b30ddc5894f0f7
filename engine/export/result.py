"""The result of a run, as the commands take it: a trained adapter, with the base that it belongs to."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from engine.adapters.peft_files import CONFIG_FILE, WEIGHTS_FILE
from engine.adapters.peft_reader import StoredAdapter
from engine.config.result_settings import ResultSettings
from engine.config.schema import ModelSettings, check
from engine.errors import InputError
from engine.hardware.profile import DTYPES
from engine.model.definition import ModelDefinition
from engine.runs import adapter, checkpoints, identity
from engine.runs.folder import REPORT_FILE, SWEEP_FILE
from engine.sampling.prompts import generation_config
from engine.text import read_json_object
from engine.weights.base import BaseWeights
from engine.weights.files import TensorFile
from engine.weights.prequantized.config import as_quantize_key
from engine.weights.skeleton import build_skeleton
from engine.weights.source import has_tokenizer, read_tokenizer
from engine.weights.store import check_layer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedAdapter:
    folder: Path
    definition: ModelDefinition
    tokenizer: Any
    dtype: torch.dtype | None  # the precision of its training, if lorafleet trained it
    is_base_given: bool  # by --model or --revision, and not by the adapter's config

    @classmethod
    def open(cls, folder: Path, settings: ResultSettings) -> "TrainedAdapter":
        if os.path.exists(folder / SWEEP_FILE):
            raise InputError(f"{folder} is a sweep. Give one of the run folders in it; its {REPORT_FILE} ranks them.")
        folder = adapter.newest(folder)
        if not (folder / CONFIG_FILE).is_file():
            raise InputError(
                f"{folder} has no {CONFIG_FILE}. Give the output_dir of a run, or a PEFT adapter's folder."
            )
        base = settings.model or read_json_object(folder / CONFIG_FILE).get("base_model_name_or_path")
        if not base:
            raise InputError(f"{folder / CONFIG_FILE} names no base model. Pass it as --model.")
        recorded = TensorFile(folder / WEIGHTS_FILE).metadata if (folder / WEIGHTS_FILE).exists() else {}
        quantize = as_quantize_key(recorded.get("quantize")) if settings.quantize == "auto" else settings.quantize
        values = {"model": base, "revision": settings.revision, "init_adapter": folder, "quantize": quantize}
        try:
            definition = ModelDefinition.from_settings(check(ModelSettings, values))
        except InputError as error:
            message = str(error).removeprefix("init_adapter: ")
            if message.startswith(f"model {base}:") and not settings.model and not settings.revision:
                message += " If the base model has moved, pass it as --model."
            raise InputError(message) from None
        tokenizer = read_tokenizer(folder) if has_tokenizer(folder) else definition.tokenizer
        warn_of_unused_revision(settings, definition)
        is_base_given = bool(settings.model or (settings.revision and definition.source.on_hub))
        return cls(folder, definition, tokenizer, DTYPES.get(recorded.get("dtype", "")), is_base_given)

    @property
    def adapter(self) -> StoredAdapter:
        assert self.definition.stored
        return self.definition.stored

    def generation_config(self) -> dict[str, Any]:
        return generation_config(self.definition, self.tokenizer)

    def last_checkpoint(self) -> checkpoints.Saved | None:
        """The adapter's folder if it is a checkpoint, and else the newest one in it."""
        for folder in [self.folder, *checkpoints.listed(self.folder)]:
            with suppress(checkpoints.Damaged):
                return checkpoints.read_manifest(folder)
        return None

    def open_weights(self) -> BaseWeights:
        """Refuses a base with a missing or damaged tensor, which transformers would fill with random values."""
        source = self.definition.source
        spec = self.definition.spec
        source.fetch_weights()
        base = BaseWeights(source.folder, build_skeleton(self.definition.config))
        for layer in range(spec.layers):
            check_layer(base, spec, layer)
        if not self._was_trained_on_base():
            problem = f"The weights of {source.name} differ from those that {self.folder} was trained on"
            if not self.is_base_given:
                flags = "--model or --revision" if source.on_hub else "--model"
                raise InputError(f"{problem}. Name the right base model with {flags}, or this one to use it anyway.")
            log.warning("%s, so the result is not the model that was trained.", problem)
        return base

    def _was_trained_on_base(self) -> bool:
        """By the fingerprint in the adapter, or else in its run's checkpoint. True if neither has one."""
        if fingerprint := self.adapter.file.metadata.get("weights"):
            return fingerprint == identity.of_weights(identity.weight_files(self.definition))
        last = self.last_checkpoint()
        return not last or last.record["identity"]["model"] == identity.of_base(self.definition)["model"]


def warn_of_unused_revision(settings: ResultSettings, definition: ModelDefinition) -> None:
    if settings.revision and not definition.source.on_hub:
        log.warning("--revision has no effect, as %s is a folder.", definition.source.name)
