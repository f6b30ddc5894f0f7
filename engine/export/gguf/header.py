"""A GGUF file's header. Names are searched for, since the gguf package would first parse every token, slowly."""

import mmap
import shutil
import struct
from pathlib import Path

_FLOAT, _BOOL, _STRING = 6, 7, 8  # the numbers of the types of values
_TRUE = struct.pack("<I?", _BOOL, True)
_ALIGNMENT = 32  # of the tensors
_LONGEST_HEADER = 1 << 27  # the largest vocabularies take an eighth of this


def has_name(gguf: Path, name: str) -> bool:
    """Of a key or of a tensor."""
    return _end_of(gguf, name) is not None


def is_true(gguf: Path, key: str) -> bool:
    return _end_of(gguf, key, _TRUE) is not None


def make_false(gguf: Path, key: str) -> None:
    """In place. A key that is not there stays absent."""
    if end := _end_of(gguf, key, _TRUE):
        with gguf.open("r+b") as file:
            file.seek(end - 1)
            file.write(b"\0")


def add_missing(gguf: Path, values: dict[str, bool | float]) -> None:
    """If a key is missing, this copies the file. One more key pads the new ones, so that the tensors stay aligned."""
    values = {key: value for key, value in values.items() if not has_name(gguf, key)}
    if not values:
        return
    added = b"".join(_string(key) + _typed(value) for key, value in values.items())
    added += _string("lorafleet.padding") + struct.pack("<I", _STRING)
    added += _string(" " * (-len(added + _string("")) % _ALIGNMENT))
    copy = gguf.with_suffix(".copy")
    with gguf.open("rb") as source, copy.open("wb") as target:
        start, key_count = struct.unpack("<16sQ", source.read(24))
        target.write(struct.pack("<16sQ", start, key_count + len(values) + 1) + added)
        shutil.copyfileobj(source, target)
    copy.replace(gguf)


def _typed(value: bool | float) -> bytes:
    if isinstance(value, bool):
        return struct.pack("<I?", _BOOL, value)
    return struct.pack("<If", _FLOAT, value)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _end_of(gguf: Path, name: str, value: bytes = b"") -> int | None:
    wanted = _string(name) + value
    with gguf.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = data.find(wanted, 0, _LONGEST_HEADER)
    return None if start < 0 else start + len(wanted)
