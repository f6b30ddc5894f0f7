"""Reads a list of dicts or a DataFrame. The rows go through JSON, so they give the same tokens as in a file."""

import datetime
import decimal
import json
from collections.abc import Iterator, Mapping
from typing import Any

from engine.data.reading.cells import UNREADABLE
from engine.data.reading.json_rows import decode
from engine.data.reading.record import MOST_CHARACTERS, Record, place_of, too_deep, too_large
from engine.errors import InputError, first_line

# How many rows of a DataFrame are converted to dicts at a time.
_FRAME_ROWS = 1024


def read_memory(name: str, rows: Any) -> Iterator[Record]:
    for number, line in enumerate(as_json_lines(name, rows), start=1):
        yield Record(number, 0, decode(line, place_of(name, number, 0)))


def as_json_lines(name: str, rows: Any) -> Iterator[str]:
    is_data_frame = hasattr(type(rows), "columns")
    if is_data_frame:
        rows = _frame_rows(name, rows)
    for number, row in enumerate(rows, start=1):
        place = place_of(name, number, 0)
        if not isinstance(row, Mapping):
            raise InputError(f'{place}: got a {type(row).__name__}. A row is a dict, such as {{"text": "..."}}.')
        try:
            line = json.dumps(row, default=_as_json, ensure_ascii=False)
        except RecursionError:
            raise too_deep(place) from None
        except (TypeError, ValueError) as error:
            raise InputError(f"{place}: {first_line(error)}. Give text, numbers, lists and dicts.") from None
        if len(line) > MOST_CHARACTERS:
            raise too_large(place)
        yield line


def _frame_rows(name: str, frame: Any) -> Iterator[dict[str, Any]]:
    if hasattr(frame, "iter_rows"):  # Polars
        yield from frame.iter_rows(named=True)
        return
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"{name}: two columns are called {repeated!r}. Rename one.")
    # pandas makes a column of integers float if one value is missing. Undo that, or 1 would be trained as "1.0".
    floats = frame.select_dtypes("float")
    is_whole = floats.isna().any() & (floats.fillna(0) % 1 == 0).all() & (floats.fillna(0).abs() < 2**53).all()
    frame = frame.astype(dict.fromkeys(floats.columns[is_whole], "Int64"))
    for start in range(0, len(frame), _FRAME_ROWS):
        part = frame.iloc[start : start + _FRAME_ROWS].rename(columns=str)
        yield from part.astype(object).where(part.notna(), None).to_dict("records")


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and scalars
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | decimal.Decimal):
        return str(value)
    # A dict is not text, so this is harmless in an unused column, and is refused in one that is used.
    return {"type": type(value).__name__, UNREADABLE: True}
