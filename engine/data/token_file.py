"""Tokenized rows in one file, which every rank maps into memory and reads only as far as it needs.

The file holds the tokens, the index, the counts as JSON, and the sizes of those three. A token that is not trained on
is stored as its complement. Only a row whose labels are not its own tokens has them stored too, after the tokens.
"""

import copy
import hashlib
import json
import mmap
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, overload

import numpy as np
from numpy.typing import NDArray

from engine.data.example import IGNORED, Example, Pair, SplitRow, digest_of
from engine.data.packing import Group
from engine.data.reading.record import place_of
from engine.data.tokenizing.counts import Counts
from engine.data.tokenizing.prepare import Kept, Preparation
from engine.errors import InputError

_FIELDS = {
    "start": "q",
    "row": "q",
    "line": "q",
    "digest": "q",
    "length": "i",
    "stored": "i",
    "targets": "i",
    "largest": "i",
    "source": "i",
    "parts": "i",  # in a row's first example, how many it has; _PAIR for a pair; 0 in the others
}
_PAIR = -2
_ENTRY = struct.Struct("<" + "".join(_FIELDS.values()))
_INDEX = np.dtype([(name, f"<{code}") for name, code in _FIELDS.items()])
_TRAILER = struct.Struct("<4q")  # the three sizes, and the checksum of the index and the counts


def write_store(file: IO[bytes], preparation: Preparation) -> None:
    index = bytearray()
    for tokens, entries in preparation.run(_pack):
        file.write(tokens)
        index += entries
    table, counts = np.frombuffer(index, _INDEX), json.dumps(asdict(preparation.counts)).encode()
    table["start"] = np.cumsum(table["stored"], dtype=np.int64) - table["stored"]
    trailer = _TRAILER.pack(file.tell(), len(index), len(counts), zlib.crc32(counts, zlib.crc32(index)))
    file.writelines([index, counts, trailer])
    file.flush()


def _pack(rows: list[Kept]) -> tuple[bytes, bytes]:
    """The tokens, and the index without their starts."""
    tokens = []
    entries = []
    for (source, row, line), parts, is_pair in rows:
        for number, part in enumerate(parts):
            ids, labels = (np.array(values, dtype="<i4") for values in part)
            is_target = labels != IGNORED
            stored = (
                np.concatenate([ids, labels]) if (labels != ids)[is_target].any() else np.where(is_target, ids, ~ids)
            )
            sizes = len(ids), len(stored), np.count_nonzero(is_target[1:]), max(ids.max(), labels.max())
            tokens.append(stored.tobytes())
            count = 0 if number else _PAIR if is_pair else len(parts)
            entries.append(_ENTRY.pack(0, row, line, _short_digest(ids, labels), *sizes, source, count))
    return b"".join(tokens), b"".join(entries)


class Store:
    def __init__(self, file: IO[bytes], path: Path, sources: Sequence[str]) -> None:
        """Raises ValueError if the file is not whole."""
        self.path = path
        self.sources = sources
        mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        tokens, index, counts, checksum = _TRAILER.unpack(bytes(mapped[-_TRAILER.size :]).rjust(_TRAILER.size, b"\1"))
        end = tokens + index + counts
        if end + _TRAILER.size != len(mapped) or zlib.crc32(mapped[tokens:end]) != checksum:
            raise ValueError(f"{path} is damaged")
        self.tokens = np.frombuffer(mapped[:tokens], "<i4")
        self.index = np.frombuffer(mapped[tokens : tokens + index], _INDEX)
        self.counts = Counts(**json.loads(bytes(mapped[tokens + index : end])))

    def token_ids(self) -> list[int]:
        """Each id that occurs."""
        occurs = np.zeros(int(self.index["largest"].max(initial=0)) + 1, dtype=bool)
        for start in range(0, len(self.tokens), 1 << 22):
            stored = self.tokens[start : start + (1 << 22)]
            ids = np.where(stored < 0, ~stored, stored)
            occurs[ids[ids < len(occurs)]] = True
        return np.flatnonzero(occurs).tolist()

    def read(self, at: int) -> tuple[NDArray[np.int32], NDArray[np.int32], str]:
        start, row, line, digest, length, size, _, _, source, _ = self.index[at].item()
        stored = self.tokens[start : start + size]
        if size > length:
            ids, labels = stored[:length].copy(), stored[length:].copy()
        else:
            ids, labels = np.where(stored < 0, ~stored, stored), np.where(stored < 0, IGNORED, stored)
        if _short_digest(ids, labels) != digest:
            raise InputError(f"{self.path}: the cached tokens are damaged. Remove that file, and run again.")
        return ids, labels, place_of(self.sources[source], row, line)


class StoredExample(Example):
    """It reads its tokens when they are first asked for."""

    __slots__ = ("_at", "_store")

    def __init__(self, store: Store, at: int) -> None:
        self._store, self._at = store, at

    def __getattr__(self, name: str) -> Any:
        if name not in Example.__slots__:
            raise AttributeError(name)
        for slot, value in zip(Example.__slots__, self._store.read(self._at), strict=True):
            try:
                object.__getattribute__(self, slot)  # the caller may have set it
            except AttributeError:
                setattr(self, slot, value)
        return getattr(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Example, (self.input_ids, self.labels, self.place)


class Rows(Sequence[Group]):
    """Some of a store's rows. Each look makes new examples, so that none outlives its step."""

    def __init__(self, store: Store, firsts: NDArray[np.intp] | None = None) -> None:
        self.store = store
        self.firsts = np.flatnonzero(store.index["parts"]) if firsts is None else firsts
        parts = store.index["parts"][self.firsts]
        self.is_pair = parts == _PAIR
        self.sizes = np.abs(parts).astype(np.int64)  # in examples

    def __len__(self) -> int:
        return len(self.firsts)

    @overload
    def __getitem__(self, at: int) -> Group: ...
    @overload
    def __getitem__(self, at: slice | NDArray[Any]) -> "Rows": ...
    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice | np.ndarray):
            return Rows(self.store, self.firsts[at])
        examples = [StoredExample(self.store, int(self.firsts[at]) + number) for number in range(self.sizes[at])]
        if len(examples) == 1:
            return examples[0]
        return Pair(examples) if self.is_pair[at] else SplitRow(examples)

    def __iter__(self) -> Iterator[Group]:
        return map(self.__getitem__, range(len(self)))

    def named(self, sources: Sequence[str]) -> "Rows":
        """The same rows, with other names for the files that they come from."""
        store = copy.copy(self.store)
        store.sources = sources
        return Rows(store, self.firsts)

    def of_examples(self, name: str) -> NDArray[np.int64]:
        """A field of the index, for each example of each row."""
        entries = np.repeat(self.firsts - self._starts(), self.sizes) + np.arange(self.sizes.sum())
        return self.store.index[name][entries].astype(np.int64)

    def of_rows(self, name: str, combine: np.ufunc = np.add) -> NDArray[np.int64]:
        """The same, combined over each row's examples."""
        return combine.reduceat(self.of_examples(name), self._starts())

    def digest(self) -> str:
        """Checkpoints hold it, so it must never change for the same tokens."""
        first = self.store.index["digest"][self.firsts]
        others = self.of_rows("digest") - first
        return hashlib.sha256(np.stack([first, others], axis=1).astype("<i8").tobytes()).hexdigest()

    def _starts(self) -> NDArray[np.int64]:
        return np.cumsum(self.sizes) - self.sizes


def _short_digest(ids: NDArray[np.int32], labels: NDArray[np.int32]) -> int:
    return int(digest_of([(ids, labels)])[:15], 16)
