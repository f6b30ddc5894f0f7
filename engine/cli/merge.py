"""`lorafleet merge`."""

from collections.abc import Sequence

from engine.cli.arguments import take_folders
from engine.cli.rank import import_quickly, on_first_rank
from engine.config.manual import flag_lines
from engine.config.read import read_settings
from engine.config.schema import MergeSettings
from engine.signals import interrupting

SUMMARY = "Merge an adapter into its base, as a plain Hugging Face model"


def usage() -> str:
    return f"usage: lorafleet merge RUN_DIR OUT_DIR [--key value ...]\n\n{flag_lines(MergeSettings)}"


def run(arguments: Sequence[str]) -> None:
    (folder, out), flags = take_folders(arguments, "merge", "RUN_DIR", "OUT_DIR")
    settings = read_settings(MergeSettings, None, flags)
    import_quickly("engine.export.merge")
    from engine.export.merge import merge

    with interrupting():
        on_first_rank(lambda: merge(folder, out, settings))
