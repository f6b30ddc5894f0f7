"""Reads JSON files: JSON lines, an array of rows, or an object that wraps one list of rows."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.data.reading.columns import Columns
from engine.data.reading.record import (
    MOST_CHARACTERS,
    MOST_NESTING,
    DecimalText,
    Record,
    data_lines,
    place_of,
    too_deep,
    too_large,
)
from engine.errors import InputError

# What is skipped between rows. Concatenated files have byte-order marks inside, and a stray comma is harmless.
_BETWEEN_ROWS = " \t\n\ufeff,"
_NEXT_VALUE = re.compile(f"[^{_BETWEEN_ROWS}]")


def read_json(path: Path, encoding: str | None, columns: Columns) -> Iterator[Record]:
    first = _first_line(path, encoding)
    read = _json_lines if first.startswith("{") and first.endswith("}") else _json_stream
    rows = ((line, row) for line, value in read(path, encoding) for row in _unwrapped(value, columns))
    for number, (line, row) in enumerate(rows, start=1):
        if not isinstance(row, dict):
            place = place_of(str(path), number, line)
            raise InputError(f'{place}: got {json.dumps(row)[:40]}. A row is an object, such as {{"text": "..."}}.')
        yield Record(number, line, row)


def decode(text: str, place: str) -> Any:
    """Raises JSONDecodeError unless the text is one value."""
    value, end = _decode_from(text, 0, place)
    if end < len(text):
        raise json.JSONDecodeError("more follows its end", text, end)
    return value


def _first_line(path: Path, encoding: str | None) -> str:
    """The first line that is not blank, stripped."""
    lines = (line.strip(_BETWEEN_ROWS) for line in data_lines(path, encoding))
    return next(filter(None, lines), "")


def _json_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(data_lines(path, encoding), start=1):
        if len(line) > MOST_CHARACTERS:
            raise too_large(f"{path}, line {number}")
        try:
            if text := line.strip(_BETWEEN_ROWS):
                yield number, decode(text, f"{path}, line {number}")
        except json.JSONDecodeError as error:
            raise _invalid(path, number, error) from None


def _json_stream(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Yield an array's values, or objects that span lines, each with its line. `json.load` could need gigabytes."""
    lines = data_lines(path, encoding)
    text = ""
    at = 0
    line = 1
    array_line = 0  # the line on which the current array starts; 0 outside an array
    while True:
        # Read far enough ahead that the next row is all in `text`, unless it is over the limit.
        more = _take(lines, 2 * MOST_CHARACTERS) if len(text) - at <= MOST_CHARACTERS else ""
        if more:
            text = text[at:] + more
            at = 0
        found = _NEXT_VALUE.search(text, at)
        start = found.start() if found else len(text)
        line += text.count("\n", at, start)
        if start == len(text) == at:
            break
        if start > at:
            at = start
        elif text[at] == "[" and not array_line:
            array_line = line
            at += 1
        elif text[at] == "]" and array_line:
            array_line = 0
            at += 1
        else:
            value, end = _value_at(text, at, path, line)
            yield line, value
            line += text.count("\n", at, end)
            at = end
    if array_line:
        raise InputError(f"{path}, line {line}: the array of line {array_line} never ends. Is the file complete?")


def _take(lines: Iterator[str], size: int) -> str:
    """Whole lines, until they have `size` characters or run out."""
    taken = []
    for line in lines:
        taken.append(line)
        size -= len(line)
        if size <= 0:
            break
    return "".join(taken)


def _value_at(text: str, start: int, path: Path, line: int) -> tuple[Any, int]:
    try:
        value, end = _decode_from(text, start, f"{path}, line {line}")
    except json.JSONDecodeError as error:
        end = len(text) if error.msg.startswith("Unterminated") else error.pos
        if end - start <= MOST_CHARACTERS:
            # If a row is written on one line, that line is at fault, even if the parser notices only on a later one.
            spans_lines = text[start : text.find("\n", start)].rstrip().endswith(("{", "["))
            if spans_lines:
                line += text.count("\n", start, error.pos)
            raise _invalid(path, line, error) from None
    if end - start > MOST_CHARACTERS:
        raise too_large(f"{path}, line {line}")
    return value, end


def _unwrapped(value: Any, columns: Columns) -> list[Any]:
    """The rows inside a wrapper such as {"version": 1, "data": [...]}, or else the value itself as the only row."""
    if isinstance(value, dict) and not columns.knows_any(value):
        lists = [each for each in value.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
        if len(lists) == 1 and columns.knows_any(lists[0][0]):
            return lists[0]
    return [value]


def _invalid(path: Path, line: int, error: json.JSONDecodeError) -> InputError:
    reason = error.msg.removesuffix(" at").removesuffix(" starting")
    shown = error.doc[error.pos : error.pos + 20].split("\n")[0]
    where = repr(shown) if shown else "its end"
    return InputError(f"{path}, line {line}: not valid JSON ({reason}, at {where}). Fix or remove that row.")


def _decode_from(text: str, start: int, place: str) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise too_deep(place) from None
    except json.JSONDecodeError:
        raise
    except KeyError as error:
        raise InputError(f"{place}: the key {error} is there twice. Keep one.") from None
    except ValueError:
        raise InputError(f"{place}: a number has thousands of digits. Put it in quotes.") from None
    if text.count("[", start, end) + text.count("{", start, end) > MOST_NESTING and _is_deeper(value, MOST_NESTING):
        raise too_deep(place)
    return value, end


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, list | dict):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in items)


def _dict_of_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A dict, but a repeated key raises KeyError, where `json` would silently keep its last value."""
    found = dict(pairs)
    if len(found) < len(pairs):
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return found


# pandas writes NaN for a missing value.
_DECODER = json.JSONDecoder(
    parse_float=DecimalText,
    parse_constant=lambda word: None if word == "NaN" else DecimalText(word),
    object_pairs_hook=_dict_of_unique_keys,
)
