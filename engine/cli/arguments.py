"""The arguments that several commands have."""

import argparse
from pathlib import Path

from engine.config.flags import FlagParser, last_value
from engine.errors import InputError

_MAX_NPROC = 99_999


def add_config_file(parser: FlagParser) -> None:
    parser.add_argument("config", nargs="?", type=Path, metavar="CONFIG.yaml", help="A file of `key: value` lines")


def add_folder(parser: FlagParser, name: str, help: str) -> None:
    parser.add_argument(name, type=lambda word: Path(word).expanduser(), metavar=name.upper(), help=help)


def add_option(parser: FlagParser, flag: str, metavar: str, help: str) -> None:
    """An option of the command that is no config key. It collects its values as text, with "" for a missing one."""
    parser.add_argument(flag, action="append", nargs="?", const="", metavar=metavar, help=help)


def read_count(values: list[str] | None, flag: str, allowed: range, remedy: str) -> int | None:
    """The value of an option from `add_option` as a whole number, or None if it is not given."""
    if not values:
        return None
    text = last_value(flag, values)
    if not text.isdecimal() or len(text) > len(str(allowed.stop)) or int(text) not in allowed:
        raise InputError(f"{flag}: got {text!r}. {remedy}.")
    return int(text)


def read_nproc(options: argparse.Namespace) -> int | None:
    return read_count(options.nproc, "--nproc", range(1, _MAX_NPROC + 1), "Give the number of ranks, 1 or more")
