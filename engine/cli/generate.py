"""`lorafleet generate`."""

import functools
from collections.abc import Sequence

from engine.cli.arguments import add_option, read_nproc
from engine.cli.rank import import_quickly
from engine.cli.spawn import run_on_ranks
from engine.config.flags import FlagParser
from engine.config.read import from_file
from engine.config.result_settings import GenerateSettings
from engine.errors import InputError

SUMMARY = "Answer a prompt or a file of them, or chat, with a run or a model"


def parser() -> FlagParser:
    parser = FlagParser(
        "lorafleet generate RUN_OR_MODEL [--prompt TEXT | --data FILE] [--key value ...]", SUMMARY, GenerateSettings
    )
    parser.add_argument(
        "run",
        metavar="RUN_OR_MODEL",
        help="A run's output_dir, a checkpoint, any PEFT adapter, or a model's folder or name on the Hub",
    )
    add_option(parser, "--nproc", "N", "How many ranks to start; by default one for each visible GPU")
    parser.list_keys_in_help()
    return parser


def run(arguments: Sequence[str]) -> None:
    options = parser().parse(arguments)
    settings = from_file(GenerateSettings, None, options.keys)
    if settings.prompt is not None and settings.data:
        raise InputError("--prompt and --data are both given. Keep one of them.")
    run_on_ranks(functools.partial(_generate, options.run, settings), read_nproc(options))


def _generate(name: str, settings: GenerateSettings) -> None:
    import_quickly("engine.export.generate")
    from engine.export.generate import generate

    generate(name, settings)
