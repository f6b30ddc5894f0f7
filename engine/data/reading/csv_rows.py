"""Reads CSV and TSV files. Every cell is text, so NA, 007 and 1.50 stay as they are."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from engine.data.reading.columns import Columns
from engine.data.reading.record import MOST_CHARACTERS, Record, data_lines, plain_name, too_large
from engine.errors import InputError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"
# The header must be within this many lines of the top. The lines above it are a title.
_TITLE_LINES = 30
# Excel reads and writes a first line such as `sep=;`.
_DELIMITER_LINE = re.compile(r'"?sep=([^"\0])"?[,;\t]*\n', re.IGNORECASE)


class _Header(NamedTuple):
    """A line near the top of the file, split as if it were the header."""

    line: int
    names: list[str]
    delimiter: str
    has_spaces: bool  # whether a space follows its delimiters


def read_csv(path: Path, encoding: str | None, columns: Columns) -> Iterator[Record]:
    top = [line[:10_000].replace("\0", "") for line in islice(data_lines(path, encoding), _TITLE_LINES)]
    if not "".join(top).strip():
        return
    header = _find_header(path, top, columns)
    names = header.names
    if repeated := [name for at, name in enumerate(names) if name.strip() and name in names[:at]]:
        raise InputError(f"{path}, line {header.line}: two columns are called {repeated[0]!r}. Rename one.")
    width = max(at + 1 for at, name in enumerate(names) if name.strip())
    plain_names = list(map(plain_name, names))
    for line, cells in _rows(path, encoding, header):
        is_header_again = len(names) > 1 and list(map(plain_name, cells)) == plain_names
        if is_header_again or not any(cell.strip() for cell in cells):
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells, but the header has {width}. Give each column a "
                f"cell, and put double quotes around one that holds {header.delimiter!r} or a line break."
            )
        yield Record(0, line, {name: cell for name, cell in zip(names, cells, strict=False) if name.strip()})


def _find_header(path: Path, top: list[str], columns: Columns) -> _Header:
    """The first line that names a known column. Only lines that look like a title may stand above it."""
    declared = _DELIMITER_LINE.fullmatch(top[0])
    delimiters = declared[1] if declared else _DELIMITERS
    lines = []
    for number, text in enumerate(top, start=1):
        is_empty = not text.strip(f" \n{delimiters}")
        if is_empty or (declared and number == 1):
            continue
        candidates = [_split(number, text, delimiter) for delimiter in delimiters]
        lines.append(max(candidates, key=lambda each: (_known_names(each, columns), len(each.names))))
    known = [line for line in lines if columns.knows_any(line.names)]
    # One known name may be a word of the title, so a line with two comes first.
    header = max(known, key=lambda line: _known_names(line, columns), default=None)
    above = [line for line in lines if header and line.line < header.line]
    not_titles = [line for line in above if header and not _is_title(line, header, top, columns)]
    if not_titles:
        # The table starts higher up, so its first line is the header, and what looked like one is data.
        header = not_titles[0] if not_titles[0] in known else None
        lines = not_titles
    if header is None:
        shown = ", ".join(lines[0].names)[:200] if lines else "none"
        raise InputError(
            f"{path}, line {lines[0].line if lines else 1}: no header with a known column is at the top. Its columns "
            f"are: {shown}. {columns.remedy_for_unknown()} Plain text needs a name that ends in .txt, and a title "
            "an empty line after it."
        )
    if any(line.line < header.line for line in above):
        columns.notes.add(f"The text above the header in line {header.line} is taken for a title, and left out.")
    return header


def _split(number: int, line: str, delimiter: str) -> _Header:
    names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return _Header(number, names, delimiter, delimiter != "\t" and f"{delimiter} " in line)


def _known_names(line: _Header, columns: Columns) -> int:
    """How many of the line's names are known columns, up to two: more are no further evidence of a header."""
    known = [name for name in line.names if columns.knows_any([name])]
    return min(len(known), 2)


def _is_title(line: _Header, header: _Header, top: list[str], columns: Columns) -> bool:
    """A title has fewer cells than the header, or it names no column and is prose or set off by an empty line."""
    filled = [name for name in line.names if name.strip()]
    names = [name for name in header.names if name.strip()]
    is_prose = (line.has_spaces and not header.has_spaces) or (len(filled) == 1 and " " in filled[0].strip())
    is_set_off = not top[header.line - 2].strip(f" \n{_DELIMITERS}") and all(columns.knows_any([n]) for n in names)
    return len(filled) < len(names) or ((is_prose or is_set_off) and not columns.knows_any(filled))


def _rows(path: Path, encoding: str | None, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each row's first line, and the row's cells."""
    line = header.line + 1
    row_lines: list[str] = []  # of the row that is being read

    def lines() -> Iterator[str]:
        size = 0
        for text in islice(data_lines(path, encoding), header.line, None):
            size = len(text) + (size if row_lines else 0)
            if size > MOST_CHARACTERS:
                raise too_large(f"{path}, line {line}")
            row_lines.append(text)
            yield text

    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    # With one column the delimiter is unknown, so no character is treated as one.
    delimiter = header.delimiter if len(header.names) > 1 else _NO_DELIMITER
    has_tabs = delimiter == "\t" or (delimiter == _NO_DELIMITER and ".tsv" in path.name.lower())
    try:
        for cells in csv.reader(lines(), delimiter=delimiter, skipinitialspace=header.has_spaces, strict=True):
            # Spreadsheets quote the cells of a TSV and other programs do not, so an opening quote may be just text.
            if has_tabs and len(row_lines) > 1 and all(t.count("\t") == len(cells) - 1 for t in row_lines if t.strip()):
                raise InputError(
                    f"{path}, line {line}: a double quote opens a cell, and the next {len(row_lines) - 1} lines could "
                    "be rows or part of that cell. Save the file as CSV or JSON lines."
                )
            yield line, cells
            line += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: not valid CSV ({error}). A cell that starts with a double quote must end with one, "
            "and have those inside it doubled."
        ) from None
