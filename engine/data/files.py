"""JSON and JSONL files -> rows. The content decides which of the two a file is, not its name."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.errors import InputError
from engine.text import read_text

_SPACE = re.compile(r"\s*")


def read_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row, after its place for messages."""
    for number, (line, row) in enumerate(_values(path, read_text(path)), start=1):
        place = f"{path}, row {number}" + (f" (line {line})" if line not in (None, number) else "")
        if not isinstance(row, dict):
            raise InputError(f'{place}: got {json.dumps(row)[:40]}. A row is an object, such as {{"text": "..."}}.')
        yield place, row


def _values(path: Path, text: str) -> Iterator[tuple[int | None, Any]]:
    # A decimal stays as it was written: an answer of 1.50 is not 1.5.
    decoder = json.JSONDecoder(parse_float=str)
    start, end, line = 0, 0, 1
    while (found := _SPACE.match(text, end)) and found.end() < len(text):
        line += text.count("\n", start, found.end())
        start = found.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # An unclosed JSONL row is only noticed on the next line.
            where = line if text.startswith("{", start) and error.lineno == line + 1 else error.lineno
            reason = error.msg.removesuffix(" at").removesuffix(" starting")
            raise InputError(f"{path}, line {where}: not valid JSON ({reason}). Mend or remove that row.") from None
        except (RecursionError, ValueError):
            raise InputError(
                f"{path}, line {line}: nested hundreds of levels deep, or a number has thousands of digits. "
                "Mend or remove that row."
            ) from None
        if isinstance(value, list):
            yield from ((None, row) for row in value)
        else:
            yield line, value
