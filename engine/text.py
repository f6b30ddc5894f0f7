"""Reading the text files that users give us, however their editor saved them, and showing their text safely."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from engine.errors import InputError, first_line

_CHUNK_BYTES = 1 << 20
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Control characters but tab and newline, halves of characters, and the marks that reorder text.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


@contextmanager
def open_bytes(path: Path, unpack: bool = True) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """With `unpack`, a gzip file gives what is inside it."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if unpack and file.peek(2)[:2] == b"\x1f\x8b" else file
    except FileNotFoundError:
        raise no_such_file(path) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be unpacked ({first_line(error)}). Copy or download it again.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or first_line(error)}. Give the path of a readable file.") from None


def no_such_file(path: Path | str) -> InputError:
    return InputError(f"{path}: no such file. Check the path; relative ones start from {Path.cwd()}.")


def text_chunks(path: Path) -> Iterator[str]:
    """The file's text, with plain newlines. UTF-8, anything with a byte-order mark, or Windows-1252."""
    with open_bytes(path) as file:
        raw = file.read(_CHUNK_BYTES)
        encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
        if encoding == "utf-8-sig" and b"\0" in raw[:4096]:
            raise InputError(
                f"{path} has NUL bytes: it is no text, or UTF-16 without a byte-order mark. Save it as UTF-8."
            )
        decoder, newlines = codecs.getincrementaldecoder(encoding)(), io.IncrementalNewlineDecoder(None, translate=True)
        line, may_be_windows = 1, encoding == "utf-8-sig"
        while True:
            # Valid UTF-8 beside a bad byte means a damaged or mixed file, which Windows-1252 would garble.
            may_be_windows = may_be_windows and (raw.isascii() or raw.decode("utf-8", "ignore").isascii())
            try:
                if encoding == "cp1252" and not may_be_windows:
                    raw.decode("ascii")  # raises, at the first character that is in doubt
                text = decoder.decode(raw, final=not raw)
            except UnicodeDecodeError as error:
                if encoding == "cp1252" or not may_be_windows:
                    line += error.object.count(b"\n", 0, error.start)
                    raise InputError(
                        f"{path}, line {line}: the text is not valid Unicode. Save the file as UTF-8."
                    ) from None
                encoding, decoder, raw = "cp1252", codecs.getincrementaldecoder("cp1252")(), error.object
                continue
            may_be_windows = may_be_windows and (encoding == "cp1252" or text.isascii())
            yield (text := newlines.decode(text, final=not raw))
            if not raw:
                return
            line, raw = line + text.count("\n"), file.read(_CHUNK_BYTES)


def read_text(path: Path) -> str:
    return "".join(text_chunks(path))


def read_json_object(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Copy or download the file again.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object. Copy or download the file again.")
    return value


def printable(text: str, encoding: str | None = None) -> str:
    """With escapes for the characters that would steer a terminal, or that its encoding lacks."""
    shown = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
    return shown.encode(encoding, "backslashreplace").decode(encoding) if encoding else shown
