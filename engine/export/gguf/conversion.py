"""The steps from a trained adapter to a GGUF file. They all take place in one temporary folder."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from engine.errors import InputError
from engine.export import merge
from engine.export.gguf import header
from engine.export.gguf.adapter import write_adapter
from engine.export.gguf.chat import ServedChat
from engine.export.gguf.converter_input import adapt_for_converter, editing
from engine.export.gguf.llama_cpp import ADAPTER_CONVERTER, MODEL_CONVERTER, LlamaCpp, ProgramFailed
from engine.export.merged_weights import MergedWeights
from engine.export.result import TrainedAdapter
from engine.families.served.differences import keys_for_ollama
from engine.families.served.white_space import has_space_only_at_start, name_in_file

log = logging.getLogger(__name__)

CONVERTER_TYPES = ("f32", "f16", "bf16", "q8_0")  # the others take a second step, by the quantizer
_MODEL = "model"
_ADAPTER = "adapter"
_CONVERTED = "converted.gguf"
_QUANTIZED = "quantized.gguf"
_ADDS_BOS = "tokenizer.ggml.add_bos_token"
_ADDS_EOS = "tokenizer.ggml.add_eos_token"
_ADDS_SPACE = "tokenizer.ggml.add_space_prefix"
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
        self.config = result.definition.config.get_text_config()
        name = name_in_file(f"{name} ({Path(result.definition.source.name).name})", result.tokenizer)
        self._flags = [f"--model-name={name}"]

    def prepare(self) -> bool:
        """Convert all but the weights, which shows early whether the converter knows this model and its tokenizer.

        Returns whether the model's file will tell servers to add BOS, which the converter has a say in.
        """
        folder = self.work / _MODEL
        folder.mkdir()
        merge.write_settings(folder, self.result, self.weights)
        adapt_for_converter(folder, self.result, self.chat)

        # The converter refuses the flag for some families, and fails without it for others.
        attempts: list[list[str]] = [[], [_NO_DRAFT_LAYERS]]
        if any(getattr(self.config, field, None) for field in _DRAFT_LAYER_FIELDS):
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
        log.info("Merging the adapter" if self.weights.targets else "Preparing the base model")
        merge.write_weights(self.work / _MODEL, self.weights, self._drop_draft_layers())
        log.info("Converting to GGUF")
        with _failing_as("converter", _NEWER):
            self._run_converter(gguf_type if gguf_type in CONVERTER_TYPES else "f16")
        shutil.rmtree(self.work / _MODEL)
        keys = keys_for_ollama(self.config)
        if self.chat.template and has_space_only_at_start(self.result.tokenizer):
            keys[_ADDS_SPACE] = False  # for Phi-3, the converter does not pass this on
        header.add_missing(self.work / _CONVERTED, keys)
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
            with editing(self.work / _MODEL / "config.json") as config:
                config.get("text_config", config)[_DRAFT_LAYER_FIELDS[0]] = 1
        arguments = [_ADAPTER, "--base", _MODEL, "--outfile", _CONVERTED, "--outtype", gguf_type]
        with _failing_as("converter for adapters", "Leave out --adapter_only, to export the merged model."):
            self.llama_cpp.convert(ADAPTER_CONVERTER, arguments, self.work)
        return self.work / _CONVERTED

    def _drop_draft_layers(self) -> tuple[str, ...]:
        """For the families that lack the flag, such as GLM-4.5. Returns how the keys of those layers start."""
        count = getattr(self.config, "num_nextn_predict_layers", 0)
        if not count or _NO_DRAFT_LAYERS in self._flags:
            return ()
        with editing(self.work / _MODEL / "config.json") as saved:
            saved.get("text_config", saved)["num_nextn_predict_layers"] = 0
        layers = range(self.config.num_hidden_layers, self.config.num_hidden_layers + count)
        return tuple(f"{trunk}.layers.{layer}." for trunk in ("model", "model.language_model") for layer in layers)

    def _run_converter(self, gguf_type: str, *flags: str) -> None:
        arguments = [_MODEL, "--outfile", _CONVERTED, "--outtype", gguf_type, *self._flags, *flags]
        self.llama_cpp.convert(MODEL_CONVERTER, arguments, self.work)

    def _check_has_head(self) -> None:
        if not header.has_name(self.work / _CONVERTED, "output.weight"):
            raise InputError(
                "The adapter makes the LM head differ from the embedding, but llama.cpp keeps only one of them for "
                "this family. Use `lorafleet merge` and another server, or train with no adapter on either."
            )


@contextmanager
def _failing_as(program: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except ProgramFailed as error:
        raise InputError(f"llama.cpp's {program} failed ({error}). {remedy}") from None
