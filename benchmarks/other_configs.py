"""Counts how many of other trainers' configs are accepted, and prints why the others are not.

    python -m benchmarks.other_configs FOLDER [FOLDER ...]

It reads each config under a folder that trains LoRA on text, as `lorafleet train` does. It downloads nothing, so a
model or a data set may still be refused when it is loaded. LLaMA-Factory's configs need its data/dataset_info.json
beside them, or under the working directory.
"""

import argparse
import logging
import re
from pathlib import Path

from engine.config.read import read_config
from engine.config.yaml_file import read_yaml
from engine.errors import InputError

# Without downloading a data set, only its name can tell that it has images, video or audio.
_MEDIA_IN_NAME = re.compile("llava|vision|mllm|rlhf_v|image|video|audio", re.IGNORECASE)


def data_of_lora_config(path: Path) -> str | None:
    """The text of its data sets. None for any other file, such as a full fine-tune or a launcher's config."""
    try:
        values, _ = read_yaml(path)
    except InputError as error:
        print(f"Not counted: {error}")
        return None
    data = values.get("datasets") or values.get("pretraining_dataset") or values.get("dataset")
    is_lora = (values.get("adapter") or values.get("finetuning_type")) in ("lora", "qlora")
    return str(data) if is_lora and data else None


def refusal_of(path: Path) -> str | None:
    try:
        read_config(path)
    except InputError as error:
        return str(error).replace(f"{path}, ", "")
    return None


def report(folder: Path) -> str:
    paths = sorted(path for path in folder.rglob("*") if path.suffix in (".yaml", ".yml"))
    configs = {path: data for path in paths if (data := data_of_lora_config(path))}
    text_only = [path for path, data in configs.items() if not _MEDIA_IN_NAME.search(data)]
    refusals = [f"{path.relative_to(folder)}: {refusal}" for path in text_only if (refusal := refusal_of(path))]
    accepted = len(text_only) - len(refusals)
    summary = (
        f"{folder}: {accepted} of {len(text_only)} text-only configs are accepted "
        f"({accepted / max(len(text_only), 1):.0%}); {len(configs) - len(text_only)} others train on images or audio."
    )
    return "\n".join([*refusals, summary])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for folder in options.folders:
        print(report(folder))


if __name__ == "__main__":
    main()
