"""`lorafleet data`."""

import json
import logging
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from engine.cli.arguments import settings_from, take_nproc, take_option
from engine.cli.rank import import_quickly, on_first_rank
from engine.config.schema import Config
from engine.errors import InputError
from engine.text import printable

if TYPE_CHECKING:
    from engine.data.token_file import Rows
    from engine.training.loop.dataset import Dataset

SUMMARY = "Show what will be trained on, with the tokens that are trained on highlighted"

_BAR_WIDTH = 40


def usage() -> str:
    return (
        "usage: lorafleet data [CONFIG.yaml] [--show N] [--json] [--key value ...]\n\n"
        "It takes the keys of `lorafleet train`, reads no weights, and leaves the tokens in the cache for the run.\n\n"
        "  --show  How many rows to show (default 3)\n"
        "  --json  Print each row to train on as a line of JSON, with input_ids and labels. A pair or a split\n"
        "          conversation takes several, each with its side or piece"
    )


def run(arguments: Sequence[str]) -> None:
    show, rest = take_option([word for word in arguments if word != "--json"], "--show")
    if show is not None and not (show.isdecimal() and len(show) < 10):
        raise InputError(f"--show: got {show!r}. Give a number of rows.")
    config = settings_from(Config, take_nproc(rest)[1])
    on_first_rank(lambda: _read_and_print(config, int(show or 3), "--json" in arguments))


def _read_and_print(config: Config, count: int, as_json: bool) -> None:
    import_quickly("engine.training.loop.dataset")
    from engine.model.definition import ModelDefinition
    from engine.runs.adapter import with_newest
    from engine.training.loop.dataset import Dataset

    definition = ModelDefinition.from_settings(with_newest(config))
    logging.getLogger("engine.data.rows.counts").disabled = not as_json  # they are in the summary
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

    for group in rows:
        for number, row in enumerate(rows_of(group)):
            line = {"input_ids": row.input_ids.tolist(), "labels": row.labels.tolist()}
            if isinstance(group, Pair):
                line["side"] = ("chosen", "rejected")[number]
            elif isinstance(group, tuple):
                line["piece"] = number + 1
            print(json.dumps(line))


def _print_rows(data: "Dataset", tokenizer: Any, count: int) -> None:
    from rich.console import Console
    from rich.text import Text

    from engine.data import preview

    console = Console(highlight=False, soft_wrap=True)
    has_colour = console.color_system is not None and not console.no_color

    def show(*parts: tuple[str, str]) -> None:
        """Text objects, so that nothing in a row is read as markup."""
        console.print(Text.assemble(*((printable(text, console.encoding), style) for text, style in parts)))

    def marked(text: str) -> tuple[str, str]:
        return (text, "black on green") if has_colour else (f"[[{text}]]", "")

    show(("The tokens that are trained on look ", ""), marked("like this"), (".\n", ""))
    for sample in preview.samples(data.train, tokenizer, count):
        show((sample.title, "bold"))
        show(*(marked(text) if is_trained else (text, "") for text, is_trained in sample.runs), ("\n", ""))
    bins = preview.histogram(data.train)
    show((f"{'tokens':>17} {'rows':>9}", "bold"))
    for first, last, rows in bins:
        bar = "#" * -(-_BAR_WIDTH * rows // max(each[2] for each in bins))
        show((f"{f'{first:,} - {last:,}':>17} {rows:9,} {bar}", ""))
    show(("\n" + "\n".join(preview.summary(data.train, data.held_out)), ""))
