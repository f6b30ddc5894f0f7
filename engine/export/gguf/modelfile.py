"""The Modelfile, with which Ollama builds the prompts of training and stops where training did."""

import os
import re
from contextlib import suppress
from pathlib import Path

from engine.config.schema import check_value
from engine.config.yaml_file import read_yaml
from engine.data.saved_settings import saved_settings
from engine.errors import InputError
from engine.export.gguf.chat import ServedChat
from engine.export.gguf.go_template import NotExpressible, go_template
from engine.export.gguf.renderers import ignores_template, renderer_lines
from engine.export.result import TrainedAdapter
from engine.runs.folder import CONFIG_FILE

_SHORTEST_CONTEXT = 4096  # Ollama's own default on most machines


def modelfile_path(gguf: Path) -> Path:
    """`Modelfile`, which Ollama finds without being told. If that belongs to something else, one named as `gguf` is."""
    candidates = [gguf.with_name("Modelfile"), gguf.with_suffix(".Modelfile")]
    for path in candidates:
        with suppress(OSError), path.open("rb") as file:
            mark = _mark(gguf).encode()
            if not path.is_symlink() and file.read(len(mark)) == mark:
                return path
    for path in candidates:
        if not os.path.lexists(path):
            return path
    raise InputError(f"{candidates[0]} and {candidates[1]} exist already. Choose another name for {gguf.name}.")


def modelfile_text(result: TrainedAdapter, chat: ServedChat, gguf: Path, base: Path | None, adds_bos: bool) -> str:
    """With `base`, `gguf` is an adapter for that file. `adds_bos` is what the model's GGUF file says."""
    lines = [f"FROM ./{base.name}", f"ADAPTER ./{gguf.name}"] if base else [f"FROM ./{gguf.name}"]
    lines += _prompt_lines(result, chat, adds_bos)
    # A token that a Modelfile cannot spell still stops the answer if it is the file's EOS, as the trained one is.
    lines += [f'PARAMETER stop "{token}"' for token in chat.stop_tokens if token.isprintable() and '"' not in token]
    lines += [
        "# Greedy answers, as from `lorafleet generate`. Ollama would sample, and penalize tokens that it has seen.",
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
        "# Ollama cuts a longer prompt without an error.",
        f"PARAMETER num_ctx {_context_length(result)}",
    ]
    return _mark(gguf) + "\n".join(lines) + "\n"


def model_name(gguf: Path) -> str:
    """One that Ollama accepts."""
    return re.sub(r"[^a-z0-9_.-]+", "-", gguf.stem.lower()).strip("-.")[:80] or "model"


def _prompt_lines(result: TrainedAdapter, chat: ServedChat, adds_bos: bool) -> list[str]:
    if ignores_template(result.definition.config.model_type):
        if not chat.template:
            raise NotExpressible("for this family Ollama always builds a chat, and training had none")
        return renderer_lines(chat.template, saved_settings(result.tokenizer).system_prompt)
    bos = (result.tokenizer.bos_token or "") if adds_bos else ""
    template = go_template(chat.template, without_start=bos) if chat.template else "{{ .Prompt }}"
    return [f'TEMPLATE """{template}"""']


def _mark(gguf: Path) -> str:
    return f"# lorafleet rewrites this file when it exports {gguf.name}. Remove this line to keep your changes.\n"


def _context_length(result: TrainedAdapter) -> int:
    """Room for the longest row of training, as far as the model has positions."""
    length = _SHORTEST_CONTEXT
    # The adapter may be that of a checkpoint, inside the run's folder.
    for folder in (result.folder, result.folder.resolve().parent):
        if (folder / CONFIG_FILE).exists():
            length = max(length, _max_length(folder / CONFIG_FILE))
            break
    return min(length, result.definition.spec.positions or length)


def _max_length(config_file: Path) -> int:
    values, places = read_yaml(config_file)
    return check_value("max_length", values.get("max_length"), places.get("max_length"))
