"""The adapter's model card."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from engine.config.values import without_folders
from engine.model.definition import ModelDefinition
from engine.runs.folder import MODEL_CARD_FILE, OWN_MARK, replace_own
from engine.text import printable

log = logging.getLogger(__name__)


def write_model_card(folder: Path, definition: ModelDefinition, facts: Mapping[str, Any]) -> None:
    """A README.md that is not ours stays as it is."""
    source, lora = definition.source, definition.lora
    # The Hub refuses a model card whose base is a path.
    head = {"base_model": source.name} if source.on_hub else {}
    about = head | {"library_name": "peft", "pipeline_tag": "text-generation", "tags": ["lora", "lorafleet"]}
    rows = {
        "Base model": without_folders(source.name),
        "Base stored as": definition.quantize.replace("none", "unquantized"),
        "Rank": lora.r,
        "Alpha": lora.alpha,
        "Modules": ", ".join(dict.fromkeys(name.split(".")[-1] for name in definition.modules)),
        "Added tokens": len(definition.vocabulary.new),
        **facts,
    }
    table = "".join(f"| {name} | {_as_text(str(value))} |\n" for name, value in rows.items())
    text = (
        f"---\n{yaml.safe_dump(about, sort_keys=False)}---\n{OWN_MARK}\n\n# {_as_text(folder.resolve().name)}\n\n"
        f"A LoRA adapter, trained with lorafleet.\n\n| | |\n|---|---|\n{table}\n## Use\n\n```python\n"
        "from peft import AutoPeftModelForCausalLM\nfrom transformers import AutoTokenizer\n\n"
        'model = AutoPeftModelForCausalLM.from_pretrained("PATH_OF_THIS_FOLDER")\n'
        'tokenizer = AutoTokenizer.from_pretrained("PATH_OF_THIS_FOLDER")\n```\n'
    )
    try:
        replace_own(folder / MODEL_CARD_FILE, text)
    except OSError as error:  # the adapter is whole without it
        log.warning("%s is not written: %s.", folder / MODEL_CARD_FILE, error.strerror)


def _as_text(text: str) -> str:
    """Nothing in it is Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&~$!#\n]|(?<![^\W_])_", lambda found: f"&#{ord(found[0])};", printable(text))
