"""`lorafleet generate`."""

from collections.abc import Sequence

from engine.cli.arguments import add_folder
from engine.cli.rank import import_quickly, on_first_rank
from engine.config.flags import FlagParser
from engine.config.read import from_file
from engine.config.result_settings import GenerateSettings

SUMMARY = "Print a trained adapter's answer to a prompt"


def parser() -> FlagParser:
    parser = FlagParser("lorafleet generate RUN_DIR --prompt TEXT [--key value ...]", SUMMARY, GenerateSettings)
    add_folder(parser, "run_dir", "A run's output_dir, a checkpoint, or any PEFT adapter")
    parser.list_keys_in_help()
    return parser


def run(arguments: Sequence[str]) -> None:
    options = parser().parse(arguments)
    settings = from_file(GenerateSettings, None, options.keys)
    import_quickly("engine.export.generate")
    from engine.export.generate import generate

    on_first_rank(lambda: generate(options.run_dir, settings))
