"""`lorafleet export`: what is checked first, which files are written, and what the user is told."""

import logging
import os
import shlex
import shutil
from pathlib import Path

import torch

from engine.config.shipping_settings import ExportSettings
from engine.errors import InputError
from engine.export.gguf.adapter import check_separable
from engine.export.gguf.chat import ServedChat
from engine.export.gguf.conversion import CONVERTER_TYPES, Conversion
from engine.export.gguf.go_template import NotExpressible
from engine.export.gguf.llama_cpp import LlamaCpp
from engine.export.gguf.modelfile import model_name, modelfile_path, modelfile_text
from engine.export.merged_weights import MergedWeights
from engine.export.result import TrainedAdapter
from engine.export.staging import staging_folder
from engine.families.served.differences import check_computable, model_differences, short_context
from engine.families.served.white_space import tokenizer_differences
from engine.hardware.profile import GIB
from engine.weights.formats import FORMATS

log = logging.getLogger(__name__)

# The merge rounds to the file's type itself, as the converter's rounding to nearest would erase small updates.
_FLOAT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def export(folder: Path, out: Path, settings: ExportSettings) -> None:
    """`out` appears whole or not at all, and after the files beside it."""
    _check_request(out, settings)
    modelfile = None if settings.base else modelfile_path(out)
    llama_cpp = LlamaCpp.find(settings.llama_cpp, needs_quantizer=settings.type not in CONVERTER_TYPES)
    result = TrainedAdapter.open(folder, settings)
    if settings.adapter_only or settings.base:
        check_separable(result, "--base" if settings.base else "--adapter_only")
    config = result.definition.config.get_text_config()
    check_computable(config, result.definition.source.name)
    chat = ServedChat.of(result)
    unmerged = result.definition.modules if settings.base else ()
    weights = MergedWeights(result, _FLOAT_TYPES.get(settings.type, torch.float16), False, unmerged)
    base = out.with_name(f"{out.stem}-base.gguf") if settings.adapter_only else None

    with staging_folder(out.with_name(f".partial-export-{out.name}"), "export", out) as work:
        if not settings.adapter_only:
            _check_space(out, weights)
        conversion = Conversion(llama_cpp, work, result, weights, chat, name=out.stem)
        adds_bos = conversion.prepare()
        try:
            text = modelfile_text(result, chat, out, base, adds_bos) if modelfile else ""
        except NotExpressible as error:
            log.warning("No Modelfile is written, as Ollama could not reproduce the training prompts: %s.", error)
            modelfile = None
        converted = conversion.adapter(settings.type) if settings.adapter_only else conversion.model(settings.type)

        # Files may have appeared in the meantime.
        _check_request(out, settings)
        if modelfile:
            modelfile = modelfile_path(out)
            (work / "Modelfile").write_text(text, encoding="utf-8")
            (work / "Modelfile").replace(modelfile)
        converted.rename(out)

    log.info("Wrote %s (%s, %.2f GiB).", out, settings.type, out.stat().st_size / GIB)
    template = chat.template.source if chat.template else ""
    for difference in (*model_differences(config), *tokenizer_differences(result.tokenizer, template)):
        log.warning("%s", difference)
    if base:
        _explain_base(folder, base, result, settings)
    if not settings.base:
        _show_commands(out, base, modelfile, short_context(config))


def _check_request(out: Path, settings: ExportSettings) -> None:
    if settings.adapter_only and settings.base:
        raise InputError("--adapter_only and --base write separate files. Export twice, with one flag each time.")
    if settings.adapter_only and settings.type not in _FLOAT_TYPES:
        raise InputError(f"--type: an adapter cannot be {settings.type}. Use f16, and quantize the base model.")
    if out.suffix != ".gguf":
        raise InputError(f"{out} does not end in .gguf. Give the file to write, such as model.gguf.")
    if not out.name.isprintable():
        raise InputError(f"{out.name!r} has characters that a Modelfile cannot hold. Choose another name.")
    if os.path.lexists(out):
        raise InputError(f"{out} exists already. Remove it, or choose another name.")


def _check_space(out: Path, weights: MergedWeights) -> None:
    """Two copies exist at a time: the merged model and the converted file, and then that and the quantized one."""
    file_bytes = sum(tensor.numel for tensor in weights.tensors()) * weights.dtype.itemsize
    # Tensors without an adapter are copied in the base's own type, which may be wider.
    base_bytes = sum(file.path.stat().st_size for file in set(weights.base.files.values()))
    needed = file_bytes + max(file_bytes, base_bytes)
    free = shutil.disk_usage(out.parent).free
    if free < needed:
        raise InputError(
            f"{out.parent} has {free / GIB:.2f} GiB free, but the export needs {needed / GIB:.2f} GiB while it runs. "
            "Free some space, or choose another folder."
        )


def _explain_base(folder: Path, base: Path, result: TrainedAdapter, settings: ExportSettings) -> None:
    command = ["lorafleet", "export", str(folder), str(base), "--base"]
    for key in sorted(settings.model_fields_set & {"model", "revision", "quantize", "llama_cpp"}):
        command += [f"--{key}", getattr(settings, key)]
    log.info("A GGUF adapter has no chat template or stop tokens. To export a base model that has them, run:")
    log.info("  %s", shlex.join(command))
    definition = result.definition
    if definition.quantize != "none" and not definition.already_quantized:
        label = FORMATS[definition.quantize].label
        log.warning("The adapter was trained on a base model in %s, so only that export gives the same results.", label)


def _show_commands(out: Path, base: Path | None, modelfile: Path | None, context: int | None) -> None:
    flags = ["-m", str(base), "--lora", str(out)] if base else ["-m", str(out)]
    if context:
        flags += ["-c", str(context)]
    log.info("llama.cpp: %s", shlex.join(["llama-server", *flags]))
    if modelfile:
        name = model_name(out)
        log.info("Ollama:    %s && ollama run %s", shlex.join(["ollama", "create", name, "-f", str(modelfile)]), name)
        if base:
            log.info("Ollama loads adapters only for some families. If it refuses this one, export the merged model.")
