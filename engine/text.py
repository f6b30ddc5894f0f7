"""Reading the text files that users give us, however their editor saved them."""

import codecs
import json
from pathlib import Path
from typing import Any

from engine.errors import InputError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """The file's text, with plain newlines. UTF-8, anything with a byte-order mark, or Windows-1252."""
    try:
        raw = path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"{path}: no such file. Check the path; relative ones start from {Path.cwd()}.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a readable file.") from None
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in raw[:4096]:
        raise InputError(f"{path} is not text, or is UTF-16 without a byte-order mark. Save it as UTF-8.")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        # Valid UTF-8 beside the bad byte means a damaged or mixed file, which Windows-1252 would garble.
        if encoding != "utf-8-sig" or not raw.decode("utf-8", "ignore").isascii() or _undefined_in_cp1252(raw):
            line = raw.count(b"\n", 0, error.start) + 1
            raise InputError(f"{path}, line {line}: the text is not valid Unicode. Save the file as UTF-8.") from None
        text = raw.decode("cp1252")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Copy or download the file again.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object. Copy or download the file again.")
    return value


def _undefined_in_cp1252(raw: bytes) -> bool:
    return any(byte in raw for byte in b"\x81\x8d\x8f\x90\x9d")
