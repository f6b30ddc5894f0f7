"""A file -> rows. Its suffix gives its kind."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from engine.data.reading.columns import Columns
from engine.data.reading.csv_rows import read_csv
from engine.data.reading.json_rows import read_json
from engine.data.reading.record import MOST_CHARACTERS, Record, data_lines, place_of, too_large
from engine.errors import InputError, first_line
from engine.text import is_utf8_beyond_ascii, open_bytes

_ARROW_SUFFIXES = {".parquet", ".arrow", ".feather"}
_READERS = {".json": read_json, ".jsonl": read_json, ".ndjson": read_json, ".csv": read_csv, ".tsv": read_csv}
ROW_SUFFIXES = {*_READERS, *_ARROW_SUFFIXES}
TEXT_SUFFIXES = {".txt", ".md"}

# Few, since a small Parquet file can unpack to huge rows, which are only measured once they are in memory.
_PARQUET_ROWS = 8
ARROW_ROWS = 256  # that are turned into Python objects at a time
_TEXT_CHARACTERS = 1 << 18  # of a text file, that are tokenized as one row
_JSON_ROW = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, encoding: str | None, columns: Columns) -> Iterator[Record]:
    # Anything else fails as JSON, so this default cannot misread a file.
    suffix = suffix_of(path) or ".json"
    if suffix not in ROW_SUFFIXES | TEXT_SUFFIXES:
        raise InputError(
            f"{path}: its name does not end in .jsonl, .json, .csv, .tsv, .parquet, .arrow or .txt, with or without "
            ".gz. Rename it, unpack it, or save it as CSV or JSON lines; a pickle is never read, as it could run code."
        )
    with open_bytes(path) as file:
        if file.read(23) == b"version https://git-lfs":
            raise InputError(f"{path} is only a Git LFS pointer. Run `git lfs pull`.")
    if suffix in _ARROW_SUFFIXES:
        return read_arrow(str(path), _batches(path, suffix))
    # One setting serves all files, and some of them may be UTF-8.
    if encoding and is_utf8_beyond_ascii(path):
        encoding = None
    return _READERS.get(suffix, _read_plain)(path, encoding, columns)


def read_arrow(source: str, batches: Iterable[Any]) -> Iterator[Record]:
    import pyarrow

    number = 0
    try:
        for batch in batches:
            for at in range(len(batch) if batch.nbytes > MOST_CHARACTERS else 0):
                if batch.slice(at, 1).nbytes > MOST_CHARACTERS:
                    raise too_large(place_of(source, number + at + 1, 0))
            for row in batch.to_pylist():
                number += 1
                yield Record(number, 0, {key: _without_gaps(value) for key, value in row.items()})
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"{source} cannot be read after row {number} ({first_line(error)}). Copy or download it again."
        ) from None


def _batches(path: Path, suffix: str) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    with open_bytes(path) as file:
        if suffix == ".parquet":
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            first = 1
            # A page is unpacked whole, and may hold many such rows.
            for group in map(table.metadata.row_group, range(table.num_row_groups)):
                if group.total_byte_size > max(group.num_rows, 1) * MOST_CHARACTERS:
                    raise too_large(place_of(str(path), first, 0) + " or one soon after")
                first += group.num_rows
            whole = table.iter_batches(_PARQUET_ROWS, use_threads=False)
        elif file.peek(6).startswith(b"ARROW1"):
            reader = ipc.open_file(file)
            whole = map(reader.get_batch, range(reader.num_record_batches))
        else:
            whole = ipc.open_stream(file)
        for batch in whole:
            batch.validate(full=True)
            yield from (batch.slice(start, ARROW_ROWS) for start in range(0, len(batch), ARROW_ROWS))


def _without_gaps(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _without_gaps(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(_without_gaps, value))
    return None if isinstance(value, float) and math.isnan(value) else value


def _read_plain(path: Path, encoding: str | None, columns: Columns) -> Iterator[Record]:
    """One document. A long one is parted at an empty line if there is one in time, or else between two words."""
    text = ""
    first = 1
    for line in data_lines(path, encoding, _TEXT_CHARACTERS):
        if first == 1 and len(text) < 100:
            _refuse_rows(path, text + line, columns)
        text += line
        if len(text) > _TEXT_CHARACTERS * (2 if line.strip() else 1):
            end = len(text) if line.endswith("\n") else text.rfind(" ") + 1 or len(text)
            yield Record(0, first, {"text": text[:end]})
            first += text.count("\n", 0, end)
            text = text[end:]
    if text:
        yield Record(0, first, {"text": text})


def _refuse_rows(path: Path, start: str, columns: Columns) -> None:
    """Excel's "Unicode Text" is a table, and its name ends in .txt."""
    names = start.lstrip().partition("\n")[0].split("\t")
    is_table = sum(columns.knows_any([name.strip('"')]) for name in names) > 1
    if is_table or _JSON_ROW.match(start):
        kind = "tsv" if is_table else "jsonl"
        raise InputError(
            f"{path}, line 1: its name says plain text, but it starts like rows. Rename it to end in .{kind}; "
            "or, to train on it as text, put that into the text column of a row."
        )
