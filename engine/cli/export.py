"""`lorafleet export`."""

from collections.abc import Sequence
from pathlib import Path

from engine.cli.arguments import add_folder
from engine.cli.rank import import_quickly, on_first_rank
from engine.config.flags import FlagParser
from engine.config.read import from_file
from engine.config.shipping_settings import ExportSettings
from engine.signals import interrupting

SUMMARY = "Write a GGUF file for llama.cpp, and a Modelfile for Ollama"


def parser() -> FlagParser:
    parser = FlagParser("lorafleet export RUN_DIR OUT.gguf [--key value ...]", SUMMARY, ExportSettings)
    add_folder(parser, "run_dir", "A run's output_dir, a checkpoint, or any PEFT adapter")
    parser.add_argument("out", type=Path, metavar="OUT.gguf", help="The file to write. The Modelfile goes beside it")
    parser.list_keys_in_help()
    return parser


def run(arguments: Sequence[str]) -> None:
    options = parser().parse(arguments)
    settings = from_file(ExportSettings, None, options.keys)
    import_quickly("engine.export.gguf.export")
    from engine.export.gguf.export import export

    with interrupting():
        on_first_rank(lambda: export(options.run_dir, options.out.expanduser(), settings))
