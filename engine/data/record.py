"""A row as a file holds it, and the limits on it."""

from typing import Any, NamedTuple

from engine.errors import InputError

MOST_CHARACTERS = 16 << 20
MOST_NESTING = 100


class Written(str):
    """A decimal as the file spells it: an answer of 1.50 is not 1.5."""


class Record(NamedTuple):
    row: int  # from 1; 0 where only lines are counted
    line: int  # 0 in a binary file
    values: dict[str, Any]


def place_of(source: str, row: int, line: int) -> str:
    if not row:
        return f"{source}, line {line}"
    return f"{source}, row {row}" + (f" (line {line})" if line not in (0, row) else "")


def too_large(place: str) -> InputError:
    return InputError(
        f"{place}: the row is over the limit of {MOST_CHARACTERS >> 20} MiB. Split it, or look for an unclosed quote."
    )


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: the row is nested over the limit of {MOST_NESTING} levels. Mend or remove it.")
