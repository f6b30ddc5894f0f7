"""What the commands' arguments have in common."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from engine.config.read import last_value, read_settings
from engine.config.schema import S
from engine.errors import InputError


def take_option(arguments: Sequence[str], flag: str, is_list: bool = False) -> tuple[str | None, list[str]]:
    """The value of a flag that is no config key, and the other arguments."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith(f"{flag}=") else [word])]
    values = []
    while flag in words:
        at = words.index(flag)
        values.append("".join(words[at + 1 : at + 2]))
        del words[at : at + 2]
    if not values:
        return None, words
    return ",".join(values) if is_list else last_value(flag, values), words


def take_nproc(arguments: Sequence[str]) -> tuple[int | None, list[str]]:
    value, rest = take_option(arguments, "--nproc")
    if value is not None and not (value.isdecimal() and len(value) < 6 and int(value) > 0):
        raise InputError(f"--nproc: got {value!r}. Give the number of ranks, 1 or more.")
    return None if value is None else int(value), rest


def settings_from(schema: type[S], arguments: Sequence[str]) -> S:
    has_file = bool(arguments) and not arguments[0].startswith("--")
    return read_settings(schema, Path(arguments[0]) if has_file else None, arguments[has_file:])


def take_folders(arguments: Sequence[str], command: str, *names: str) -> tuple[list[Path], list[str]]:
    """The folders that come before the flags, and the flags."""
    given = list(takewhile(lambda word: not word.startswith("--"), arguments))
    if len(given) != len(names):
        raise InputError(
            f"{command}: got {len(given)} folders. Write `lorafleet {command} {' '.join(names)}`, then flags."
        )
    return [Path(word).expanduser() for word in given], list(arguments[len(given) :])
