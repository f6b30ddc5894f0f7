"""Reads one file's rows, with the reader that its suffix calls for. Arrow, Parquet and plain text are read here."""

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

# Few rows are read at a time: a small Parquet file can unpack to huge rows, whose size shows only in memory.
_PARQUET_ROWS = 8
# How many rows are converted to Python objects at a time.
ARROW_ROWS = 256
# A text file is tokenized in rows of about this many characters.
_TEXT_CHARACTERS = 1 << 18
_JSON_ROW = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, encoding: str | None, columns: Columns) -> Iterator[Record]:
    # A file without a suffix is tried as JSON. That cannot misread it, since anything else fails to parse.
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
        return read_arrow(str(path), _arrow_batches(path, suffix))
    # The `encoding` setting applies to all of a run's files, but some of them may be UTF-8 anyway.
    if encoding and is_utf8_beyond_ascii(path):
        encoding = None
    return _READERS.get(suffix, _read_plain)(path, encoding, columns)


def read_arrow(source: str, batches: Iterable[Any]) -> Iterator[Record]:
    import pyarrow

    number = 0
    try:
        for batch in batches:
            if batch.nbytes > MOST_CHARACTERS:
                for at in range(len(batch)):
                    if batch.slice(at, 1).nbytes > MOST_CHARACTERS:
                        raise too_large(place_of(source, number + at + 1, 0))
            for row in batch.to_pylist():
                number += 1
                yield Record(number, 0, {key: _without_nulls(value) for key, value in row.items()})
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"{source} cannot be read after row {number} ({first_line(error)}). Copy or download it again."
        ) from None


def _arrow_batches(path: Path, suffix: str) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    with open_bytes(path) as file:
        if suffix == ".parquet":
            parquet_file = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            first = 1
            # Check the sizes before reading, since a page is unpacked whole and may hold many huge rows.
            for group in map(parquet_file.metadata.row_group, range(parquet_file.num_row_groups)):
                if group.total_byte_size > max(group.num_rows, 1) * MOST_CHARACTERS:
                    raise too_large(place_of(str(path), first, 0) + " or one soon after")
                first += group.num_rows
            batches = parquet_file.iter_batches(_PARQUET_ROWS, use_threads=False)
        elif file.peek(6).startswith(b"ARROW1"):
            reader = ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = ipc.open_stream(file)
        for batch in batches:
            batch.validate(full=True)
            yield from (batch.slice(start, ARROW_ROWS) for start in range(0, len(batch), ARROW_ROWS))


def _without_nulls(value: Any) -> Any:
    """Arrow gives each dict the keys of all others in its column, as nulls. This removes them, and makes NaN None."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(_without_nulls, value))
    return None if isinstance(value, float) and math.isnan(value) else value


def _read_plain(path: Path, encoding: str | None, columns: Columns) -> Iterator[Record]:
    """The file is one document. A long one is cut at an empty line or, if none comes soon, between two words."""
    text = ""
    first = 1
    for line in data_lines(path, encoding, _TEXT_CHARACTERS):
        if first == 1 and len(text) < 100:
            _refuse_rows(path, text + line, columns)
        text += line
        limit = 2 * _TEXT_CHARACTERS if line.strip() else _TEXT_CHARACTERS
        if len(text) > limit:
            end = len(text)
            if not line.endswith("\n") and " " in text:
                end = text.rfind(" ") + 1
            yield Record(0, first, {"text": text[:end]})
            first += text.count("\n", 0, end)
            text = text[end:]
    if text:
        yield Record(0, first, {"text": text})


def _refuse_rows(path: Path, start: str, columns: Columns) -> None:
    """Refuse a text file that holds rows. For example, Excel saves a table as "Unicode Text" with the suffix .txt."""
    names = start.lstrip().partition("\n")[0].split("\t")
    known = [name for name in names if columns.knows_any([name.strip('"')])]
    is_table = len(known) > 1
    if is_table or _JSON_ROW.match(start):
        kind = "tsv" if is_table else "jsonl"
        raise InputError(
            f"{path}, line 1: its name says plain text, but it starts like rows. Rename it to end in .{kind}; "
            "or, to train on it as text, put that into the text column of a row."
        )
