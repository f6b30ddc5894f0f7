"""A trained adapter, with the base that it belongs to."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from engine.adapters.peft_files import CONFIG_FILE, WEIGHTS_FILE
from engine.chat.encoder import ChatEncoder
from engine.config.schema import ModelSettings, ResultSettings, check
from engine.errors import InputError
from engine.hardware.profile import DTYPES
from engine.model.definition import ModelDefinition
from engine.runs import adapter, checkpoints, identity
from engine.text import read_json_object
from engine.weights.base import BaseWeights
from engine.weights.files import TensorFile
from engine.weights.skeleton import build_skeleton
from engine.weights.source import has_tokenizer, read_tokenizer
from engine.weights.unit import check_layer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    folder: Path
    definition: ModelDefinition
    tokenizer: Any
    dtype: torch.dtype | None  # that it was trained in, if we trained it
    is_base_given: bool

    @classmethod
    def open(cls, folder: Path, settings: ResultSettings) -> "Result":
        folder = adapter.newest(folder)
        if not (folder / CONFIG_FILE).is_file():
            raise InputError(
                f"{folder} has no {CONFIG_FILE}. Give the output_dir of a run, or a PEFT adapter's folder."
            )
        base = settings.model or read_json_object(folder / CONFIG_FILE).get("base_model_name_or_path")
        if not base:
            raise InputError(f"{folder / CONFIG_FILE} names no base model. Pass it as --model.")
        recorded = TensorFile(folder / WEIGHTS_FILE).metadata if (folder / WEIGHTS_FILE).exists() else {}
        quantize = recorded.get("quantize") if settings.quantize == "auto" else settings.quantize
        try:
            definition = ModelDefinition.from_settings(
                check(ModelSettings, {"model": base, "init_adapter": folder, "quantize": quantize})
            )
        except InputError as error:
            moved = str(error).startswith(f"model {base}:") and not settings.model
            hint = " If the base has moved, pass it as --model." * moved
            raise InputError(str(error).removeprefix("init_adapter: ") + hint) from None
        tokenizer = read_tokenizer(folder) if has_tokenizer(folder) else definition.tokenizer
        return cls(folder, definition, tokenizer, DTYPES.get(recorded.get("dtype", "")), bool(settings.model))

    def generation_config(self) -> dict[str, Any]:
        """The base's, stopping also at the token that ended the answers in training, which a base model's does not."""
        path, text = self.definition.source.folder / "generation_config.json", self.definition.config.get_text_config()
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        config = read_json_object(path) if path.exists() else {name: getattr(text, name, None) for name in names}
        config.pop("_from_model_config", None)
        known = config.get("eos_token_id")
        ends = [*(known if isinstance(known, list) else [known]), self.tokenizer.eos_token_id]
        if self.tokenizer.chat_template:
            with suppress(InputError):
                ends += ChatEncoder(self.tokenizer).stop_ids()
        return config | {"eos_token_id": list(dict.fromkeys(end for end in ends if end is not None)) or None}

    def open_weights(self) -> BaseWeights:
        """It names a missing or damaged tensor, where transformers would fill in random values."""
        source, spec = self.definition.source, self.definition.spec
        source.fetch_weights()
        checkpoint = BaseWeights(source.folder, build_skeleton(self.definition.config))
        for layer in range(spec.layers):
            check_layer(checkpoint, spec, layer)
        if not self._has_own_base():
            problem = f"The weights of {source.name} differ from those that {self.folder} was trained on"
            if not self.is_base_given:
                raise InputError(f"{problem}. Pass the right base as --model, or this one if you mean it.")
            log.warning("%s, so the result is not the model that was trained.", problem)
        return checkpoint

    def _has_own_base(self) -> bool:
        """As far as the adapter, or else its run's checkpoint, tells."""
        assert self.definition.stored
        if fingerprint := self.definition.stored.file.metadata.get("weights"):
            return fingerprint == identity.of_weights(identity.weight_files(self.definition))
        for folder in [self.folder, *checkpoints.listed(self.folder)]:
            with suppress(checkpoints.Damaged):
                recorded = checkpoints.read_manifest(folder).record["identity"]
                return recorded["model"] == identity.of_base(self.definition)["model"]
        return True
