"""CSV and TSV. Every cell is text, so NA, 007 and 1.50 stay as they are."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from engine.data.reading.columns import Columns, plain_name
from engine.data.reading.record import MOST_CHARACTERS, Record, data_lines, too_large
from engine.errors import InputError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"
_TITLE_LINES = 30  # that may stand above the header
_DECLARED = re.compile(r'"?sep=([^"\0])"?[,;\t]*\n', re.IGNORECASE)


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    has_spaces: bool  # after its delimiters


def read_csv(path: Path, encoding: str | None, columns: Columns) -> Iterator[Record]:
    top = [line[:10_000].replace("\0", "") for line in islice(data_lines(path, encoding), _TITLE_LINES)]
    if not "".join(top).strip():
        return
    header = _find_header(path, top, columns)
    names = header.names
    if twice := [name for at, name in enumerate(names) if name.strip() and name in names[:at]]:
        raise InputError(f"{path}, line {header.line}: two columns are called {twice[0]!r}. Rename one.")
    named = max(at + 1 for at, name in enumerate(names) if name.strip())
    plain = list(map(plain_name, names))
    for line, cells in _rows(path, encoding, header):
        is_header_again = len(names) > 1 and list(map(plain_name, cells)) == plain
        if is_header_again or not any(cell.strip() for cell in cells):
            continue
        if len(cells) < named or any(cell.strip() for cell in cells[named:]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells, but the header has {named}. Give each column a "
                f"cell, and put double quotes around one that holds {header.delimiter!r} or a line break."
            )
        yield Record(0, line, {name: cell for name, cell in zip(names, cells, strict=False) if name.strip()})


def _find_header(path: Path, top: list[str], columns: Columns) -> _Header:
    """The first line that names a column that we know. Only narrower lines, which are a title, may stand above it."""
    declared = _DECLARED.fullmatch(top[0])
    delimiters = declared[1] if declared else _DELIMITERS
    lines = [
        max((_split(number, line, delimiter) for delimiter in delimiters), key=lambda each: _rank(each, columns))
        for number, line in enumerate(top, start=1)
        if line.strip(f" \n{delimiters}") and not (declared and number == 1)
    ]
    known = [line for line in lines if columns.knows_any(line.names)]
    header = next((line for line in known if _rank(line, columns)[0] > 1), known[0] if known else None)
    above = [line for line in lines if header and line.line < header.line]
    if header and (wide := [line for line in above if not _is_title(line, header, top, columns)]):
        header = wide[0] if wide[0] in known else None
        lines = wide
    if header is None:
        shown = ", ".join(lines[0].names)[:200] if lines else "none"
        raise InputError(
            f"{path}, line {lines[0].line if lines else 1}: no header with a known column is at the top. Its columns "
            f"are: {shown}. Map them with --columns instruction=YOURS,output=YOURS, or text=YOURS. Plain text needs "
            "a name that ends in .txt, and a title an empty line after it."
        )
    if any(line.line < header.line for line in above):
        columns.notes.add(f"The text above the header in line {header.line} is taken for a title, and left out.")
    return header


def _split(number: int, line: str, delimiter: str) -> _Header:
    names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return _Header(number, names, delimiter, delimiter != "\t" and f"{delimiter} " in line)


def _rank(line: _Header, columns: Columns) -> tuple[int, int]:
    return min(sum(columns.knows_any([name]) for name in line.names), 2), len(line.names)


def _is_title(line: _Header, header: _Header, top: list[str], columns: Columns) -> bool:
    filled = [name for name in line.names if name.strip()]
    names = [name for name in header.names if name.strip()]
    is_prose = (line.has_spaces and not header.has_spaces) or (len(filled) == 1 and " " in filled[0].strip())
    is_set_off = not top[header.line - 2].strip(f" \n{_DELIMITERS}") and all(columns.knows_any([n]) for n in names)
    return len(filled) < len(names) or ((is_prose or is_set_off) and not columns.knows_any(filled))


def _rows(path: Path, encoding: str | None, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row, after its first line's number."""
    line = header.line + 1
    taken: list[str] = []  # the row's lines so far

    def lines() -> Iterator[str]:
        size = 0
        for text in islice(data_lines(path, encoding), header.line, None):
            size = len(text) + (size if taken else 0)
            if size > MOST_CHARACTERS:
                raise too_large(f"{path}, line {line}")
            taken.append(text)
            yield text

    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    # With one column, nothing shows which character a spreadsheet took for the delimiter and so put in quotes.
    delimiter = header.delimiter if len(header.names) > 1 else _NO_DELIMITER
    has_tabs = delimiter == "\t" or (delimiter == _NO_DELIMITER and ".tsv" in path.name.lower())
    try:
        for cells in csv.reader(lines(), delimiter=delimiter, skipinitialspace=header.has_spaces, strict=True):
            # Spreadsheets quote the cells of a TSV, and other programs do not.
            if has_tabs and len(taken) > 1 and all(t.count("\t") == len(cells) - 1 for t in taken if t.strip()):
                raise InputError(
                    f"{path}, line {line}: a double quote opens a cell, and the next {len(taken) - 1} lines could be "
                    "rows or part of that cell. Save the file as CSV or JSON lines."
                )
            yield line, cells
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: not valid CSV ({error}). A cell that starts with a double quote must end with one, "
            "and have those inside it doubled."
        ) from None
