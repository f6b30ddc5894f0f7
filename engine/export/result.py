"""A trained adapter, with the base that it belongs to."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from engine.config.schema import ModelSettings, ResultSettings, check
from engine.data.chat import ChatEncoder
from engine.data.example import IGNORED
from engine.errors import InputError
from engine.hardware.profile import DTYPES
from engine.model.blueprint import Blueprint
from engine.model.checkpoint import Checkpoint, TensorFile
from engine.model.frozen import check_layer
from engine.model.peft_folder import CONFIG_FILE, WEIGHTS_FILE
from engine.model.skeleton import build_skeleton
from engine.model.source import has_tokenizer, read_tokenizer
from engine.text import read_json_object


@dataclass(frozen=True)
class Result:
    blueprint: Blueprint
    tokenizer: Any
    dtype: torch.dtype | None  # that it was trained in, if we trained it

    @classmethod
    def open(cls, folder: Path, settings: ResultSettings) -> "Result":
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
            blueprint = Blueprint.draw(
                check(ModelSettings, {"model": base, "init_adapter": folder, "quantize": quantize})
            )
        except InputError as error:
            moved = str(error).startswith(f"model {base}:") and not settings.model
            hint = " If the base has moved, pass it as --model." * moved
            raise InputError(str(error).removeprefix("init_adapter: ") + hint) from None
        tokenizer = read_tokenizer(folder) if has_tokenizer(folder) else blueprint.tokenizer
        return cls(blueprint, tokenizer, DTYPES.get(recorded.get("dtype", "")))

    def generation_config(self) -> dict[str, Any]:
        """The base's, stopping also at the token that ended the answers in training, which a base model's does not."""
        path, text = self.blueprint.source.folder / "generation_config.json", self.blueprint.config.get_text_config()
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        config = read_json_object(path) if path.exists() else {name: getattr(text, name, None) for name in names}
        config.pop("_from_model_config", None)
        known = config.get("eos_token_id")
        ends = [*(known if isinstance(known, list) else [known]), self.tokenizer.eos_token_id]
        if self.tokenizer.chat_template:
            chat, turns = (
                ChatEncoder(self.tokenizer),
                [{"role": role, "content": "Hi"} for role in ("user", "assistant")],
            )
            with suppress(InputError):
                last = [label for label in chat.encode(turns)[1] if label != IGNORED][-1:]
                ends += [label for label in last if label in chat.control_tokens]
        return config | {"eos_token_id": list(dict.fromkeys(end for end in ends if end is not None)) or None}

    def open_weights(self) -> Checkpoint:
        """It names a missing or damaged tensor, where transformers would fill in random values."""
        source, spec = self.blueprint.source, self.blueprint.spec
        source.fetch_weights()
        checkpoint = Checkpoint(source.folder, build_skeleton(self.blueprint.config))
        for layer in range(spec.layers):
            check_layer(checkpoint, spec, layer)
        return checkpoint
