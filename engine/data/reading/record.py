"""A row as it is read from a file, how messages name its place, and the limits on its size."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from engine.errors import InputError
from engine.text import text_lines

MOST_CHARACTERS = 16 << 20
MOST_NESTING = 100


class DecimalText(str):
    """A JSON decimal that is kept as the file spells it, since an answer of 1.50 must not be trained as 1.5."""


class Record(NamedTuple):
    row: int  # from 1; 0 where only lines are counted
    line: int  # 0 in a binary file
    values: dict[str, Any]


def plain_name(name: str) -> str:
    """A column's name as it is compared: without case, surrounding spaces or a byte-order mark."""
    return name[:100].strip().strip("\ufeff").lower()


def data_lines(path: Path, encoding: str | None, longest: int = MOST_CHARACTERS + 1) -> Iterator[str]:
    return text_lines(path, encoding, longest, ", or set encoding to its own, such as cp1252 or cp1251")


def place_of(source: str, row: int, line: int) -> str:
    if not row:
        return f"{source}, line {line}"
    if line in (0, row):
        return f"{source}, row {row}"
    return f"{source}, row {row} (line {line})"


def no_rows(source: str) -> InputError:
    return InputError(f"{source} has no rows. Give a file with one JSON object per line, or a table with a header.")


def too_large(place: str) -> InputError:
    return InputError(
        f"{place}: the row is over the limit of {MOST_CHARACTERS >> 20} MiB. Split it, or look for an unclosed quote."
    )


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: the row is nested over the limit of {MOST_NESTING} levels. Fix or remove it.")
