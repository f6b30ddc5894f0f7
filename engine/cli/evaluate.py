"""`lorafleet eval`."""

import functools
from collections.abc import Sequence

from engine.cli.arguments import add_option, read_nproc
from engine.cli.rank import import_quickly
from engine.cli.spawn import run_on_ranks
from engine.config.flags import FlagParser
from engine.config.read import from_file
from engine.config.result_settings import EvalSettings

SUMMARY = "Score a run on rows, with and without its adapter: loss, exact match, or your reward"


def parser() -> FlagParser:
    parser = FlagParser("lorafleet eval RUN [--data FILE] [--json] [--key value ...]", SUMMARY, EvalSettings)
    parser.add_argument("run", metavar="RUN", help="A run's output_dir, a checkpoint, any PEFT adapter, or a model")
    parser.add_argument("--json", action="store_true", help="Print JSON in place of the table")
    add_option(parser, "--nproc", "N", "How many ranks to start; by default one for each visible GPU")
    parser.list_keys_in_help()
    return parser


def run(arguments: Sequence[str]) -> None:
    options = parser().parse(arguments)
    settings = from_file(EvalSettings, None, options.keys)
    run_on_ranks(functools.partial(_evaluate, options.run, settings, options.json), read_nproc(options))


def _evaluate(name: str, settings: EvalSettings, as_json: bool) -> None:
    import_quickly("engine.export.evaluate")
    from engine.export.evaluate import print_scores

    print_scores(name, settings, as_json)
