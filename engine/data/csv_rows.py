"""CSV and TSV. Every cell is text, so NA, 007 and 1.50 stay as they are."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from engine.data.columns import Columns, plain_name
from engine.data.record import MOST_CHARACTERS, Record, too_large
from engine.errors import InputError
from engine.text import text_chunks

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"
_TITLE_LINES = 30  # that may stand above the header
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str


def find_header(path: Path, columns: Columns) -> Header | None:
    """The first line that names two columns that we know, or else the first that names one."""
    top = list(islice(lines_of(path), _TITLE_LINES))
    declared = _DECLARED.fullmatch(top[0].rstrip("\n")) if top else None
    found = []
    for number, line in enumerate(top, start=1):
        for delimiter in declared[1] if declared and declared[1] not in '"\0' else _DELIMITERS:
            names = next(csv.reader([line[:10_000].replace("\0", "")], delimiter=delimiter, skipinitialspace=True), [])
            if known := sum(columns.knows_any([name]) for name in names):
                found.append((min(known, 2), -number, len(names), Header(number, names, delimiter)))
    return max(found)[-1] if found else None


def read_csv(path: Path, header: Header) -> Iterator[Record]:
    names, lines = header.names, islice(lines_of(path), header.line - 1, None)
    has_spaces = f"{header.delimiter} " in next(lines) and header.delimiter != "\t"
    if twice := [name for at, name in enumerate(names) if name.strip() and name in names[:at]]:
        raise InputError(f"{path}, line {header.line}: two columns are called {twice[0]!r}. Rename one.")
    line, size = header.line + 1, 0

    def measured(source: Iterable[str]) -> Iterator[str]:
        nonlocal size
        for each in source:
            if (size := size + len(each)) > MOST_CHARACTERS:
                raise too_large(f"{path}, line {line}")
            yield each

    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    # With one column, nothing shows which character a spreadsheet took for the delimiter and so put in quotes.
    delimiter = header.delimiter if len(names) > 1 else _NO_DELIMITER
    reader = csv.reader(measured(lines), delimiter=delimiter, skipinitialspace=has_spaces, strict=True)
    named, plain = max(at + 1 for at, name in enumerate(names) if name.strip()), list(map(plain_name, names))
    try:
        for cells in reader:
            is_header_again = len(names) > 1 and all(map(str.__eq__, map(plain_name, cells), plain))
            if any(cell.strip() for cell in cells) and not is_header_again:
                if len(cells) < named or any(cell.strip() for cell in cells[named:]):
                    raise InputError(
                        f"{path}, line {line}: {len(cells)} cells, but the header has {named}. Give each column a "
                        f"cell, and put double quotes around one that holds {delimiter!r} or a line break."
                    )
                yield Record(0, line, {name: cell for name, cell in zip(names, cells, strict=False) if name.strip()})
            line, size = header.line + reader.line_num + 1, 0
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: not valid CSV ({error}). A cell that starts with a double quote must end with one, "
            "and have those inside it doubled."
        ) from None


def lines_of(path: Path, most: int | None = None) -> Iterator[str]:
    """With their line breaks. A line beyond `most` characters comes in parts; without it, a huge one is refused."""
    rest, number = "", 1
    for chunk in text_chunks(path):
        *lines, rest = (rest + chunk).split("\n")
        number += len(lines)
        yield from (line + "\n" for line in lines)
        if most and len(rest) > most:
            end = rest.rfind(" ") + 1 or len(rest)
            yield rest[:end]
            rest = rest[end:]
        elif len(rest) > MOST_CHARACTERS:
            raise too_large(f"{path}, line {number}")
    if rest:
        yield rest
