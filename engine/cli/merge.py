"""`lorafleet merge`."""

from collections.abc import Sequence

from engine.cli.arguments import add_folder
from engine.cli.rank import import_quickly, on_first_rank
from engine.config.flags import FlagParser
from engine.config.read import from_file
from engine.config.result_settings import MergeSettings
from engine.signals import interrupting

SUMMARY = "Merge an adapter into its base model, as a plain Hugging Face model"


def parser() -> FlagParser:
    parser = FlagParser("lorafleet merge RUN_DIR OUT_DIR [--key value ...]", SUMMARY, MergeSettings)
    add_folder(parser, "run_dir", "A run's output_dir, a checkpoint, or any PEFT adapter")
    add_folder(parser, "out_dir", "A new or empty folder for the merged model")
    parser.list_keys_in_help()
    return parser


def run(arguments: Sequence[str]) -> None:
    options = parser().parse(arguments)
    settings = from_file(MergeSettings, None, options.keys)
    import_quickly("engine.export.merge")
    from engine.export.merge import merge

    with interrupting():
        on_first_rank(lambda: merge(options.run_dir, options.out_dir, settings))
