"""A file of any known format -> rows. The first bytes decide, and the name only where they cannot."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from engine.data.columns import Columns
from engine.data.csv_rows import find_header, lines_of, read_csv
from engine.data.json_rows import read_json
from engine.data.record import MOST_CHARACTERS, Record, place_of, too_large
from engine.errors import InputError, first_line
from engine.text import open_bytes, text_chunks

JSON_SUFFIXES, TABLE_SUFFIXES, TEXT_SUFFIXES = {".json", ".jsonl", ".ndjson"}, {".csv", ".tsv"}, {".txt", ".md"}
BINARY_SUFFIXES = {".parquet", ".arrow", ".feather"}
ARROW_ROWS = 256  # that are turned into Python objects at a time

_TEXT_CHARACTERS = 1 << 18  # of a text file, that are tokenized as one row
_UNREAD = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an old Office file. Save it as CSV",
    b"%PDF-": "a PDF. Save its text as a .txt file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"\x80\x04\x95": "a pickle, which could run code. Save it as JSON or Parquet",
    b"\x80\x05\x95": "a pickle, which could run code. Save it as JSON or Parquet",
    b"version https://git-lfs": "only a Git LFS pointer. Run `git lfs pull`",
}
_JSON_ROW = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, columns: Columns) -> Iterator[Record]:
    with open_bytes(path) as file:
        magic, suffix = file.read(32), suffix_of(path)
    if what := next((what for mark, what in _UNREAD.items() if magic.startswith(mark)), None):
        raise InputError(f"{path} is {what}.")
    if magic.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")) or suffix in BINARY_SUFFIXES:
        return read_arrow(str(path), _batches(path, magic))
    start = next((text for chunk in text_chunks(path) if (text := chunk.lstrip())), "")
    if not start or _JSON_ROW.match(start) or (start[0] in "[{" and suffix not in TEXT_SUFFIXES | TABLE_SUFFIXES):
        return read_json(path, columns)
    if suffix in TEXT_SUFFIXES:
        # Excel's "Unicode Text" is a table.
        names = start.split("\n")[0].split("\t")
        if sum(columns.knows_any([name.strip('"')]) for name in names) < 2:
            return _read_plain(path)
    if header := find_header(path, columns):
        return read_csv(path, header)
    if suffix in JSON_SUFFIXES:
        return read_json(path, columns)
    first = start.split("\n")[0][:80]
    raise InputError(
        f"{path}, line 1: no header with a known column is at the top, which starts with {first!r}. Name the columns "
        "instruction and output, or text, or map them with columns. Plain text needs a name that ends in .txt."
    )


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


def _batches(path: Path, magic: bytes) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    with open_bytes(path) as file:
        if magic.startswith(b"PAR1"):
            whole = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(ARROW_ROWS)
        elif magic.startswith(b"ARROW1"):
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


def _read_plain(path: Path) -> Iterator[Record]:
    """One document. A long one is parted at an empty line if there is one in time, or else at any line's end."""
    lines: list[str] = []
    first, size = 1, 0
    for line in lines_of(path, most=_TEXT_CHARACTERS):
        lines.append(line)
        size += len(line)
        if size > _TEXT_CHARACTERS * (2 if line.strip() else 1):
            yield Record(0, first, {"text": (text := "".join(lines))})
            lines, first, size = [], first + text.count("\n"), 0
    if lines:
        yield Record(0, first, {"text": "".join(lines)})
