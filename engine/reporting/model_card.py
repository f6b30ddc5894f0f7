"""The adapter's model card."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from engine.adapters.targets import parameter_names, short_names
from engine.config.values import without_folders
from engine.model.definition import ModelDefinition
from engine.runs.folder import MODEL_CARD_FILE, OWN_MARK, replace_own
from engine.text import printable
from engine.weights.multimodal import CAUSAL_LM_CLASS
from engine.weights.prequantized.config import quantization_of

log = logging.getLogger(__name__)

_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]<>|&~$!#\n]|(?<![^\W_])_")  # an underscore inside a word is harmless
_FOLDER = '"PATH_OF_THIS_FOLDER"'
_DECODING_CONFIGS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}


def write_model_card(folder: Path, definition: ModelDefinition, facts: Mapping[str, Any]) -> None:
    """`facts` are further rows of its table. A README.md that lorafleet has not written stays as it is."""
    sections = [
        f"---\n{yaml.safe_dump(_metadata(definition), sort_keys=False)}---\n{OWN_MARK}",
        f"# {_escape(folder.resolve().name)}",
        "A LoRA adapter, trained with lorafleet.",
        _table({**_settings(definition), **facts}),
        "## Use",
        "\n".join(["```python", *_loading_code(definition), "```"]),
    ]
    try:
        replace_own(folder / MODEL_CARD_FILE, "\n\n".join(sections) + "\n")
    except OSError as error:  # the adapter is whole without it
        log.warning("%s is not written: %s.", folder / MODEL_CARD_FILE, error.strerror)


def _metadata(definition: ModelDefinition) -> dict[str, Any]:
    # The Hub refuses a model card whose base is a path.
    base = {"base_model": definition.source.name} if definition.source.on_hub else {}
    return base | {"library_name": "peft", "pipeline_tag": "text-generation", "tags": ["lora", "lorafleet"]}


def _settings(definition: ModelDefinition) -> dict[str, Any]:
    spec = definition.spec
    modules = [module for module in definition.modules if module not in spec.parameter_targets]
    lora = definition.lora
    return {
        "Base model": without_folders(definition.source.name),
        "Base stored as": _stored_as(definition),
        "Rank": ", ".join(map(str, sorted({lora.rank_of(target) for target in definition.modules}))),
        "Alpha": ", ".join(map(str, sorted({lora.alpha_of(target) for target in definition.modules}))),
        "Modules": ", ".join([*short_names(modules), *parameter_names(spec, definition.modules)]),
        "Added tokens": len(definition.vocabulary.new),
    }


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
