"""Looking into a GGUF file. Names are searched for, since the gguf package would first parse every token, slowly."""

import mmap
import struct
from pathlib import Path

_TRUE = struct.pack("<I?", 7, True)  # the number of the type bool, and the value
_LONGEST_HEADER = 1 << 27  # the largest vocabularies take an eighth of this


def has_tensor(gguf: Path, name: str) -> bool:
    return _end_of(gguf, name) is not None


def is_true(gguf: Path, key: str) -> bool:
    return _end_of(gguf, key, _TRUE) is not None


def make_false(gguf: Path, key: str) -> None:
    """In place. A key that is not there stays absent."""
    if end := _end_of(gguf, key, _TRUE):
        with gguf.open("r+b") as file:
            file.seek(end - 1)
            file.write(b"\0")


def _end_of(gguf: Path, name: str, value: bytes = b"") -> int | None:
    wanted = struct.pack("<Q", len(name)) + name.encode() + value
    with gguf.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = data.find(wanted, 0, _LONGEST_HEADER)
    return None if start < 0 else start + len(wanted)
