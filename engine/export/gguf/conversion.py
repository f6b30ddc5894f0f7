"""The steps from a trained adapter to a GGUF file. They all take place in one temporary folder."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engine.errors import InputError
from engine.export import merge
from engine.export.gguf import header
from engine.export.gguf.adapter import write_adapter
from engine.export.gguf.chat import ServedChat
from engine.export.gguf.llama_cpp import ADAPTER_CONVERTER, MODEL_CONVERTER, LlamaCpp, ProgramFailed
from engine.export.merged_weights import MergedWeights
from engine.export.result import TrainedAdapter
from engine.text import read_json_object

log = logging.getLogger(__name__)

CONVERTER_TYPES = ("f32", "f16", "bf16", "q8_0")  # the others take a second step, by the quantizer
_MODEL = "model"
_ADAPTER = "adapter"
_CONVERTED = "converted.gguf"
_QUANTIZED = "quantized.gguf"
_ADDS_BOS = "tokenizer.ggml.add_bos_token"
_ADDS_EOS = "tokenizer.ggml.add_eos_token"
# Leaves out the layers that only draft tokens. Training has not adapted them, and many checkpoints lack them.
_NO_DRAFT_LAYERS = "--no-mtp"
_DRAFT_LAYER_FIELDS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")
_NEWER = "Give a newer checkout of llama.cpp as --llama_cpp, or use `lorafleet merge` and another server."


class Conversion:
    def __init__(
        self,
        llama_cpp: LlamaCpp,
        work: Path,
        result: TrainedAdapter,
        weights: MergedWeights,
        chat: ServedChat,
        name: str,
    ) -> None:
        self.llama_cpp = llama_cpp
        self.work = work
        self.result = result
        self.weights = weights
        self.chat = chat
        # llama.cpp chooses how some tokenizers treat white space by the name in the file, so the base's is kept in it.
        self._flags = [f"--model-name={name} ({Path(result.definition.source.name).name})"]

    def prepare(self) -> bool:
        """Convert all but the weights, which shows early whether the converter knows this model and its tokenizer.

        Returns whether the model's file will tell servers to add BOS, which the converter has a say in.
        """
        folder = self.work / _MODEL
        folder.mkdir()
        merge.write_settings(folder, self.result, self.weights)
        _adapt_tokenizer_files(folder, self.result.tokenizer, self.chat)

        # The converter refuses the flag for some families, and fails without it for others.
        config = self.result.definition.config.get_text_config()
        attempts: list[list[str]] = [[], [_NO_DRAFT_LAYERS]]
        if any(getattr(config, field, None) for field in _DRAFT_LAYER_FIELDS):
            attempts.reverse()
        reasons = []
        for flags in attempts:
            try:
                self._run_converter("f16", *flags, "--vocab-only")
            except ProgramFailed as error:
                reasons.append(str(error))
                continue
            self._flags += flags
            return self.chat.may_add_bos and header.is_true(self.work / _CONVERTED, _ADDS_BOS)
        reason = next((reason for reason in reversed(reasons) if "mtp" not in reason), reasons[0])
        raise InputError(f"llama.cpp cannot convert {self.result.definition.source.name} ({reason}). {_NEWER}")

    def model(self, gguf_type: str) -> Path:
        log.info("Writing the weights")
        merge.write_weights(self.work / _MODEL, self.weights)
        log.info("Converting to GGUF")
        with _failing_as("converter", _NEWER):
            self._run_converter(gguf_type if gguf_type in CONVERTER_TYPES else "f16")
        shutil.rmtree(self.work / _MODEL)
        # The tokenizer's files cannot say this: the converter recognizes a tokenizer by its output, with the BOS.
        header.make_false(self.work / _CONVERTED, _ADDS_EOS)
        if not self.chat.may_add_bos:
            header.make_false(self.work / _CONVERTED, _ADDS_BOS)
        # For some families, llama.cpp takes the embedding for the LM head, whatever the model has.
        if self.weights.spec.tied != self.weights.tied or self.weights.spec.untied_by_adapter:
            self._check_has_head()
        if gguf_type in CONVERTER_TYPES:
            return self.work / _CONVERTED
        log.info("Quantizing to %s", gguf_type)
        with _failing_as("quantizer", "Install a newer llama.cpp, or use --type q8_0, which needs no quantizer."):
            self.llama_cpp.quantize(_CONVERTED, _QUANTIZED, gguf_type, self.work)
        return self.work / _QUANTIZED

    def adapter(self, gguf_type: str) -> Path:
        write_adapter(self.work / _ADAPTER, self.weights)
        if _NO_DRAFT_LAYERS in self._flags:
            # This converter has no such flag. It needs a count of draft layers, but writes nothing of them.
            with _editing(self.work / _MODEL / "config.json") as config:
                config.get("text_config", config)[_DRAFT_LAYER_FIELDS[0]] = 1
        arguments = [_ADAPTER, "--base", _MODEL, "--outfile", _CONVERTED, "--outtype", gguf_type]
        with _failing_as("converter for adapters", "Leave out --adapter_only, to export the merged model."):
            self.llama_cpp.convert(ADAPTER_CONVERTER, arguments, self.work)
        return self.work / _CONVERTED

    def _run_converter(self, gguf_type: str, *flags: str) -> None:
        arguments = [_MODEL, "--outfile", _CONVERTED, "--outtype", gguf_type, *self._flags, *flags]
        self.llama_cpp.convert(MODEL_CONVERTER, arguments, self.work)

    def _check_has_head(self) -> None:
        if not header.has_tensor(self.work / _CONVERTED, "output.weight"):
            raise InputError(
                "The adapter makes the LM head differ from the embedding, but llama.cpp keeps only one of them for "
                "this family. Use `lorafleet merge` and another server, or train with no adapter on either."
            )


def _adapt_tokenizer_files(folder: Path, tokenizer: Any, chat: ServedChat) -> None:
    with _editing(folder / "tokenizer_config.json") as config:
        config.pop("auto_map", None)
        # Without this key, each server would guess.
        config["add_bos_token"] = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        if chat.template and _has_space_only_at_start(tokenizer):
            config["add_prefix_space"] = False
        if chat.stop_tokens:
            config["eos_token"] = chat.stop_tokens[0]
        if chat.template:
            config["chat_template"] = chat.template.source
        if isinstance(tokenizer.chat_template, dict) and chat.template:
            templates = tokenizer.chat_template | {"default": chat.template.source}
            config["chat_template"] = [{"name": name, "template": source} for name, source in templates.items()]
        # Beside a tokenizer.model, the converter learns of added tokens only from this key, which transformers omits.
        added = tokenizer.added_tokens_decoder
        config["added_tokens_decoder"] = {id_: token.__getstate__() for id_, token in added.items()}
        for token in config["added_tokens_decoder"].values():
            # A server prints a token that is not special, even the one at which it stops.
            token["special"] = token["special"] or token["content"] in chat.stop_tokens
    with _editing(folder / "config.json") as config:
        config.pop("auto_map", None)


def _has_space_only_at_start(tokenizer: Any) -> bool:
    """Whether SentencePiece's leading space is left out after a control token.

    llama.cpp puts it there too, or nowhere. For a chat, which starts with a control token, nowhere is right.
    """
    at_start = tokenizer.tokenize("a")[0]
    after_control_token = tokenizer.tokenize(f"{tokenizer.eos_token}a")[1:]
    return at_start.startswith("\u2581") and after_control_token == ["a"]


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    value = read_json_object(path)
    yield value
    path.write_text(json.dumps(value))


@contextmanager
def _failing_as(program: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except ProgramFailed as error:
        raise InputError(f"llama.cpp's {program} has failed ({error}). {remedy}") from None
