"""Counts how many of other trainers' configs are accepted, and prints why the others are not.

    python -m benchmarks.other_configs FOLDER [FOLDER ...]

It reads every YAML file under each folder as `lorafleet train` does, and downloads nothing. So a model or a data set
may still be refused when it is loaded. LLaMA-Factory's configs need its data/dataset_info.json beside them, or under
the working directory.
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


def is_text_only(path: Path) -> bool:
    try:
        values, _ = read_yaml(path)
    except InputError:
        return True  # so that it counts as refused
    return not _MEDIA_IN_NAME.search(str(values.get("datasets") or values.get("dataset")))


def refusal_of(path: Path) -> str | None:
    try:
        read_config(path)
    except InputError as error:
        return str(error).replace(f"{path}, ", "")
    return None


def report(folder: Path) -> str:
    paths = sorted(path for path in folder.rglob("*") if path.suffix in (".yaml", ".yml"))
    text_only = list(filter(is_text_only, paths))
    refusals = [f"{path.relative_to(folder)}: {refusal}" for path in text_only if (refusal := refusal_of(path))]
    accepted = len(text_only) - len(refusals)
    summary = (
        f"{folder}: {accepted} of {len(text_only)} text-only configs are accepted "
        f"({accepted / max(len(text_only), 1):.0%}); {len(paths) - len(text_only)} others train on images or audio."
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
