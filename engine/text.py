"""Reading the text files that users give us, writing JSON, and showing text safely in a terminal."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engine.errors import InputError, first_line

# Control characters other than tab and newline, lone surrogates, and bidirectional overrides.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


@contextmanager
def open_bytes(path: Path, unpack: bool = True) -> Iterator[Any]:
    """With `unpack`, a .gz file gives what is inside it."""
    try:
        with gzip.open(path) if unpack and path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise no_such_file(path) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be unpacked ({first_line(error)}). Copy or download it again.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or first_line(error)}. Give the path of a readable file.") from None


def no_such_file(path: Path | str) -> InputError:
    return InputError(f"{path}: no such file. Check the path; relative ones start from {Path.cwd()}.")


def text_lines(path: Path, encoding: str | None = None, longest: int = -1, remedy: str = "") -> Iterator[str]:
    """The lines of a file, with every kind of line break turned into a newline.

    A line with more than `longest` characters comes in parts. A byte-order mark wins over `encoding`.
    """
    number = 1
    with open_bytes(path) as file:
        marked = json.detect_encoding(file.peek(4)[:4])
        if marked in ("utf-8-sig", "utf-16", "utf-32"):
            encoding = marked
        encoding = encoding or "utf-8"
        text = io.TextIOWrapper(file, encoding)
        try:
            while line := text.readline(longest):
                if number == 1 and "\0" in line:
                    problem = "it has NUL bytes, so it is not text, or it is UTF-16 without a byte-order mark"
                    raise InputError(f"{path}, line 1: {problem}. Save the file as UTF-8{remedy}.")
                number += line.count("\n")
                yield line
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                number += error.object.count(b"\n", 0, error.start)
            problem = f"the text is not valid {encoding.removesuffix('-sig').upper()}"
            raise InputError(f"{path}, line {number}: {problem}. Save the file as UTF-8{remedy}.") from None


def is_utf8_beyond_ascii(path: Path) -> bool:
    """Whether the file is valid UTF-8 and not plain ASCII. Text in another encoding hardly ever is."""
    with open_bytes(path) as file:
        blocks = iter(lambda: file.read(1 << 20), b"")
        try:
            # A list, so that the whole file is decoded even if the first block is not ASCII.
            is_ascii = [text.isascii() for text in codecs.iterdecode(blocks, "utf-8")]
        except UnicodeDecodeError:
            return False
    return not all(is_ascii)


def read_text(path: Path) -> str:
    return "".join(text_lines(path))


def read_json_object(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Copy or download the file again.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object. Copy or download the file again.")
    return value


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def printable(text: str, encoding: str | None = None) -> str:
    """The text with escapes for characters that would control a terminal, or that its encoding lacks."""
    shown = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
    return shown.encode(encoding, "backslashreplace").decode(encoding) if encoding else shown
