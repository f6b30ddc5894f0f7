"""`lorafleet generate`."""

from collections.abc import Sequence

from engine.cli.arguments import take_folders
from engine.cli.rank import import_quickly, on_first_rank
from engine.config.manual import flag_lines
from engine.config.read import read_settings
from engine.config.schema import GenerateSettings

SUMMARY = "Print a trained adapter's answer to a prompt"


def usage() -> str:
    return f"usage: lorafleet generate RUN_DIR --prompt TEXT [--key value ...]\n\n{flag_lines(GenerateSettings)}"


def run(arguments: Sequence[str]) -> None:
    (folder,), flags = take_folders(arguments, "generate", "RUN_DIR")
    settings = read_settings(GenerateSettings, None, flags)
    import_quickly("engine.export.generate")
    from engine.export.generate import generate

    on_first_rank(lambda: generate(folder, settings))
