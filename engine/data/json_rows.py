"""JSON arrays and JSON lines, a row at a time. The content decides which of the two a file is, not its name."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.data.columns import Columns
from engine.data.record import MOST_CHARACTERS, MOST_NESTING, Record, Written, place_of, too_deep, too_large
from engine.errors import InputError
from engine.text import text_chunks

# Byte-order marks are left inside files that were joined. A comma too many between rows changes nothing.
_BETWEEN_ROWS = re.compile(r"[\s\ufeff,]*")
_LONGEST_WORD = 16  # an error this near the end of what was read may only be a word cut in two


def read_json(path: Path, columns: Columns) -> Iterator[Record]:
    rows = ((line, row) for line, value in _Scanner(path).values() for row in _unwrapped(value, columns))
    for number, (line, row) in enumerate(rows, start=1):
        if not isinstance(row, dict):
            place, shown = place_of(str(path), number, line), json.dumps(row)[:40]
            raise InputError(f'{place}: got {shown}. A row is an object, such as {{"text": "..."}}.')
        yield Record(number, line, row)


def _unwrapped(value: Any, columns: Columns) -> list[Any]:
    """The rows in such as {"version": 1, "data": [...]}."""
    if isinstance(value, dict) and not columns.knows_any(value):
        lists = [each for each in value.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
        if len(lists) == 1 and columns.knows_any(lists[0][0]):
            return lists[0]
    return [value]


class _Scanner:
    def __init__(self, path: Path) -> None:
        self.path, self.chunks = path, text_chunks(path)
        self.text, self.at, self.line = "", 0, 1

    def values(self) -> Iterator[tuple[int, Any]]:
        """Each value at the top, or inside an array at the top, after its line."""
        opened = 0  # the array's line
        while first := self._next_character():
            if first == ("]" if opened else "["):
                opened, self.at = 0 if opened else self.line, self.at + 1
            else:
                yield self.line, self._value()
        if opened:
            raise InputError(
                f"{self.path}, line {self.line}: the array of line {opened} never ends. Is the file whole?"
            )

    def _next_character(self) -> str:
        while True:
            found = _BETWEEN_ROWS.match(self.text, self.at)
            self._move_to(found.end() if found else self.at)
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def _value(self) -> Any:
        place = f"{self.path}, line {self.line}"
        while True:
            try:
                value, end = decode(self.text, self.at, place)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.text) - _LONGEST_WORD
                if may_go_on and len(self.text) - self.at > MOST_CHARACTERS:
                    raise too_large(place) from None
                if may_go_on and self._read_more():
                    continue
                raise self._refusal(error) from None
            if end - self.at > MOST_CHARACTERS:
                raise too_large(place)
            self._move_to(end)
            return value

    def _refusal(self, error: json.JSONDecodeError) -> InputError:
        # An unclosed JSON line is only noticed on the next one.
        later = error.doc.count("\n", self.at, error.pos)
        is_unclosed = later == 1 and error.doc[error.pos - 1 : error.pos + 1] == "\n{"
        line, reason = self.line + later - is_unclosed, error.msg.removesuffix(" at").removesuffix(" starting")
        shown = error.doc[error.pos : error.pos + 20].split("\n")[0]
        return InputError(
            f"{self.path}, line {line}: not valid JSON ({reason}, at {shown!r}). Mend or remove that row."
        )

    def _move_to(self, position: int) -> None:
        self.line, self.at = self.line + self.text.count("\n", self.at, position), position

    def _read_more(self) -> bool:
        if (chunk := next(self.chunks, None)) is not None:
            self.text, self.at = self.text[self.at :] + chunk, 0
        return chunk is not None


def decode(text: str, start: int, place: str) -> tuple[Any, int]:
    """One value, and where it ends."""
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
    if text.count("[", start, end) + text.count("{", start, end) > MOST_NESTING and _depth(value) > MOST_NESTING:
        raise too_deep(place)
    return value, end


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, list | dict)]:
        depth, level = (
            depth + 1,
            [item for each in level for item in (each.values() if isinstance(each, dict) else each)],
        )
    return depth


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return found


# pandas writes NaN for a missing value.
_DECODER = json.JSONDecoder(
    parse_float=Written, parse_constant=lambda word: None if word == "NaN" else Written(word), object_pairs_hook=_object
)
