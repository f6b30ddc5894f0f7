"""The model cards of an adapter and of a merged model. They name no local folder, since users share them."""

import html
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from engine.adapters.targets import parameter_names, short_names
from engine.config.sources import without_folders
from engine.data.saved_settings import saved_settings
from engine.errors import InputError
from engine.model.definition import ModelDefinition
from engine.runs.folder import MODEL_CARD_FILE, OWN_MARK, replace_own
from engine.text import printable, read_text
from engine.weights.multimodal import CAUSAL_LM_CLASS, default_class_name
from engine.weights.prequantized.config import quantization_of

log = logging.getLogger(__name__)

_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]<>|&~$!#\n]|(?<![^\W_])_")  # an underscore inside a word is harmless
_TABLE_ROW = re.compile(r"^\| (\w[\w -]*) \| (.*) \|$", re.MULTILINE)
_FOLDER = '"PATH_OF_THIS_FOLDER"'
_DECODING_CONFIGS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}


def write_model_card(folder: Path, definition: ModelDefinition, facts: Mapping[str, Any]) -> None:
    """`facts` are further rows of its table. A README.md that lorafleet has not written stays as it is."""
    text = _card(
        head=_front_matter(definition, "peft") + OWN_MARK,
        title=folder.resolve().name,
        summary="A LoRA adapter, trained with lorafleet.",
        rows={**_settings(definition), **facts},
        code=_loading_code(definition),
    )
    try:
        replace_own(folder / MODEL_CARD_FILE, text)
    except OSError as error:  # the adapter is complete without it
        log.warning("%s is not written: %s.", folder / MODEL_CARD_FILE, error.strerror)


def published_card(adapter_folder: Path, definition: ModelDefinition, repository: str) -> str:
    """The card of an adapter as it is on the Hub."""
    return _card(
        head=_front_matter(definition, "peft"),
        title=repository.partition("/")[2],
        summary="A LoRA adapter.",
        rows=_rows_with_run(adapter_folder, definition),
        code=[line.replace(_FOLDER, f'"{repository}"') for line in _loading_code(definition)],
    )


def merged_card(adapter_folder: Path, definition: ModelDefinition, title: str) -> str:
    auto_class = default_class_name(definition.config.model_type)
    return _card(
        head=_front_matter(definition, "transformers"),
        title=title,
        summary="A model with a LoRA adapter merged into its weights by lorafleet. The table describes the training.",
        rows=_rows_with_run(adapter_folder, definition),
        code=[
            f"from transformers import {auto_class}, AutoTokenizer",
            "",
            f"model = {auto_class}.from_pretrained({_FOLDER})",
            f"tokenizer = AutoTokenizer.from_pretrained({_FOLDER})",
        ],
    )


def _card(head: str, title: str, summary: str, rows: Mapping[str, Any], code: list[str]) -> str:
    code_block = "\n".join(["```python", *code, "```"])
    return "\n\n".join([head.rstrip(), f"# {_escape(title)}", summary, _table(rows), "## Use", code_block]) + "\n"


def _rows_with_run(adapter_folder: Path, definition: ModelDefinition) -> dict[str, Any]:
    """The adapter's settings, and the facts of its run as the card in its folder has them, if lorafleet wrote that."""
    text = ""
    with suppress(InputError):
        text = read_text(adapter_folder / MODEL_CARD_FILE)
    found = _TABLE_ROW.findall(text) if OWN_MARK in text else []
    facts = {name: html.unescape(value) for name, value in found}
    # Older cards may have the data's folders.
    if "Data" in facts:
        facts["Data"] = ", ".join(map(without_folders, facts["Data"].split(", ")))
    settings = _settings(definition)
    return settings | {name: value for name, value in facts.items() if name not in settings}


def _front_matter(definition: ModelDefinition, library: str) -> str:
    # The Hub refuses a model card whose base is a path.
    base = {"base_model": definition.source.name} if definition.source.on_hub else {}
    fields = base | {"library_name": library, "pipeline_tag": "text-generation", "tags": ["lora", "lorafleet"]}
    return f"---\n{yaml.safe_dump(fields, sort_keys=False)}---\n"


def _settings(definition: ModelDefinition) -> dict[str, Any]:
    spec = definition.spec
    modules = [module for module in definition.modules if module not in spec.parameter_targets]
    lora = definition.lora
    return {
        "Base model": without_folders(definition.source.name),
        **({"Revision": definition.source.revision} if definition.source.revision else {}),
        "Base stored as": _stored_as(definition),
        "Rank": ", ".join(map(str, sorted({lora.rank_of(target) for target in definition.modules}))),
        "Alpha": ", ".join(map(str, sorted({lora.alpha_of(target) for target in definition.modules}))),
        "Modules": ", ".join([*short_names(modules), *parameter_names(spec, definition.modules)]),
        "Added tokens": len(definition.vocabulary.new),
        **_formats(definition),
    }


def _formats(definition: ModelDefinition) -> dict[str, str]:
    """Whoever uses the model has to write prompts in the form that it was trained on."""
    saved = saved_settings(definition.tokenizer)
    rows = {"System prompt": saved.system_prompt, "Prompts": saved.prompt_format, "Answers": saved.answer_format}
    return {name: text for name, text in rows.items() if text}


def _stored_as(definition: ModelDefinition) -> str:
    return definition.quantize.replace("none", "unquantized").replace("block_fp8", "fp8 with its own scales")


def _table(rows: Mapping[str, Any]) -> str:
    return "\n".join(["| | |", "|---|---|", *(f"| {name} | {_escape(str(value))} |" for name, value in rows.items())])


def _loading_code(definition: ModelDefinition) -> list[str]:
    key_form = definition.key_form
    is_plain = not key_form.key_mapping() and not definition.spec.table_grows and not _decoding_config(definition)
    if key_form.auto_class == CAUSAL_LM_CLASS and is_plain:
        lines = [
            "from peft import AutoPeftModelForCausalLM",
            "from transformers import AutoTokenizer",
            "",
            f"model = AutoPeftModelForCausalLM.from_pretrained({_FOLDER})",
        ]
    else:
        lines = _loading_in_two_steps(definition)
    return [*lines, f"tokenizer = AutoTokenizer.from_pretrained({_FOLDER})"]


def _decoding_config(definition: ModelDefinition) -> str | None:
    """The class that makes transformers decode the base. PEFT cannot add an adapter to quantized experts."""
    if definition.spec.all_stacks.keys().isdisjoint(definition.modules):
        return None
    return _DECODING_CONFIGS.get(quantization_of(definition.config).get("quant_method", ""))


def _loading_in_two_steps(definition: ModelDefinition) -> list[str]:
    """The base, then the adapter. AutoPeftModelForCausalLM has no class for this base, or one with other keys.

    Or the base has a table of per-layer inputs to grow, for which transformers would take a copy in fp32.
    Or its experts have to be decoded.
    """
    key_form = definition.key_form
    vocabulary = definition.vocabulary
    base_options = "".join(f", {name}={value!r}" for name, value in definition.base_options().items())
    classes = [key_form.auto_class, "AutoTokenizer"]
    if decoding_config := _decoding_config(definition):
        classes.append(decoding_config)
        base_options += f", quantization_config={decoding_config}(dequantize=True)"
    lines = [
        "from peft import PeftConfig, PeftModel",
        f"from transformers import {', '.join(classes)}",
        "",
        f"config = PeftConfig.from_pretrained({_FOLDER})",
        f"base = {key_form.auto_class}.from_pretrained(config.base_model_name_or_path{base_options})",
    ]
    if vocabulary.size != vocabulary.stored:
        lines.append(f"base.resize_token_embeddings({vocabulary.size}, mean_resizing=False)")
        if (table := definition.spec.table) and definition.spec.table_grows:
            lines.append("table = base.get_per_layer_input_embeddings().weight.data")
            lines.append(f"table[{table.rows}:] = table[:{table.rows}].mean(0)  # as in training")
    key_mapping = key_form.key_mapping()
    if not key_mapping:
        return [*lines, f"model = PeftModel.from_pretrained(base, {_FOLDER})"]
    pattern, replacement = next(iter(key_mapping.items()))
    entries = ", ".join(f'r"{old}": "{new}"' for old, new in key_mapping.items())
    return [
        "import re",
        "",
        *lines,
        "# The adapter was trained on a class that has other names for the text model's modules.",
        f'config.target_modules = {{re.sub(r"{pattern}", "{replacement}", name) for name in config.target_modules}}',
        f"key_mapping = {{{entries}}}",
        f"model = PeftModel.from_pretrained(base, {_FOLDER}, config=config, key_mapping=key_mapping)",
    ]


def _escape(text: str) -> str:
    """So that nothing in it is read as Markdown or HTML."""
    return _MARKDOWN_SIGNS.sub(lambda found: f"&#{ord(found[0])};", printable(text))
