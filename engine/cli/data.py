"""`lorafleet data`."""

import argparse
import json
import logging
import math
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from engine.cli.arguments import add_config_file, add_option, read_count, read_nproc
from engine.cli.rank import import_quickly, on_first_rank
from engine.config.flags import FlagParser
from engine.config.read import from_file
from engine.config.schema import Config
from engine.text import printable

if TYPE_CHECKING:
    from engine.data.token_file import Rows
    from engine.training.loop.dataset import Dataset

SUMMARY = "Show what will be trained on, with the tokens that are trained on highlighted"

_SHOWN_ROWS = 3
_BAR_WIDTH = 40


def parser() -> FlagParser:
    parser = FlagParser(
        "lorafleet data [CONFIG.yaml] [--show N] [--json] [--key value ...]",
        "It takes the keys of `lorafleet train`, reads no weights, and leaves the tokens in the cache for the run.",
        Config,
    )
    add_config_file(parser)
    add_option(parser, "--show", "N", f"How many rows to show (default {_SHOWN_ROWS})")
    add_option(parser, "--nproc", "N", argparse.SUPPRESS)  # so that a `train` command line works here as it is
    parser.add_argument(
        "--json",
        action="store_true",
        help="Print each row to train on as a line of JSON, with input_ids and labels. A pair or a split "
        "conversation takes several lines, each with its side or piece",
    )
    return parser


def run(arguments: Sequence[str]) -> None:
    options = parser().parse(arguments)
    show = read_count(options.show, "--show", range(10**9), "Give a number of rows")
    read_nproc(options)
    config = from_file(Config, options.config, options.keys)
    on_first_rank(lambda: _read_and_print(config, _SHOWN_ROWS if show is None else show, options.json))


def _read_and_print(config: Config, count: int, as_json: bool) -> None:
    import_quickly("engine.training.loop.dataset")
    from engine.model.definition import ModelDefinition
    from engine.runs.adapter import with_newest
    from engine.training.loop.dataset import Dataset

    definition = ModelDefinition.from_settings(with_newest(config))
    logging.getLogger("engine.data.rows.counts").disabled = not as_json  # the summary repeats the counts
    data = Dataset.read(config, definition)
    try:
        if as_json:
            _print_json(data.train)
        else:
            _print_rows(data, definition.tokenizer, count)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print_json(rows: "Rows") -> None:
    from engine.data.example import Pair
    from engine.data.packing import rows_of
    from engine.data.token_file import GOOD, StoredExample

    for group in rows:
        for number, row in enumerate(rows_of(group)):
            line = {"input_ids": row.input_ids.tolist(), "labels": row.labels.tolist()}
            if isinstance(group, Pair):
                line["side"] = ("chosen", "rejected")[number]
            elif isinstance(group, tuple):
                line["piece"] = number + 1
            elif isinstance(group, StoredExample) and group.rating:
                line["label"] = group.rating == GOOD
            print(json.dumps(line))


def _print_rows(data: "Dataset", tokenizer: Any, count: int) -> None:
    from rich.console import Console
    from rich.text import Text

    from engine.data import preview

    console = Console(highlight=False, soft_wrap=True)
    has_colour = console.color_system is not None and not console.no_color

    def show(*parts: tuple[str, str]) -> None:
        """Print pairs of text and style. As `Text` objects, nothing in a row is read as rich's markup."""
        console.print(Text.assemble(*((printable(text, console.encoding), style) for text, style in parts)))

    def marked(text: str) -> tuple[str, str]:
        return (text, "black on green") if has_colour else (f"[[{text}]]", "")

    if data.train.are_prompts:
        show(("The model samples answers to these prompts, and is trained on those.\n", ""))
    else:
        show(("The tokens that are trained on look ", ""), marked("like this"), (".\n", ""))
    for sample in preview.samples(data.train, tokenizer, count):
        show((sample.title, "bold"))
        show(*(marked(text) if is_trained else (text, "") for text, is_trained in sample.runs), ("\n", ""))
    bins = preview.histogram(data.train)
    show((f"{'tokens':>17} {'rows':>9}", "bold"))
    most_rows = max((rows for _, _, rows in bins), default=1)
    for shortest, longest, rows in bins:
        lengths = f"{shortest:,} - {longest:,}"
        bar = "#" * math.ceil(_BAR_WIDTH * rows / most_rows)
        show((f"{lengths:>17} {rows:9,} {bar}", ""))
    show(("\n" + "\n".join(preview.summary(data.train, data.held_out)), ""))
