"""Tokenized rows in one file, which every rank maps into memory and reads only as far as it needs.

The file has four sections: the tokens, an index with an entry for each example, the `Counts` as JSON, and a trailer.
Labels usually take no room: a token that is not trained on is stored as its bitwise complement, which is negative. Only
an example whose labels differ from its tokens has them stored as well, after its tokens. GRPO's prompts are followed by
an attachment of JSON.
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
from typing import IO, Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from engine.data.example import IGNORED, Example, Pair, SplitRow, digest_of
from engine.data.packing import Group
from engine.data.reading.record import place_of
from engine.data.tokenizing.counts import Counts
from engine.data.tokenizing.prepare import KeptRow, Preparation
from engine.errors import InputError

# The fields of an index entry, with their struct codes.
_FIELDS = {
    "start": "q",  # the example's position in the tokens section
    "row": "q",  # its row and line in its source, for messages
    "line": "q",
    "digest": "q",  # a hash of its ids and labels
    "length": "i",  # its number of tokens
    "stored": "i",  # its number of values in the tokens section: twice the length if its labels are stored
    "targets": "i",  # how many of its tokens are trained on
    "largest": "i",  # its largest id
    "source": "i",  # the number of its file or data set
    "parts": "i",  # in a row's first example, the row's number of examples, or _PAIR; 0 in the row's other examples
    "rating": "b",  # GOOD or BAD if KTO has read a label for it, else 0
    "attached": "i",  # the size of its attachment, in values of the tokens section
    "attachment_digest": "q",
}
GOOD = 1
BAD = -1
_RATINGS = {True: GOOD, False: BAD, None: 0}
# Its absolute value is a pair's number of examples.
_PAIR = -2
_TOKENS_PER_SCAN = 1 << 22
_ENTRY = struct.Struct("<" + "".join(_FIELDS.values()))
_INDEX = np.dtype([(name, f"<{code}") for name, code in _FIELDS.items()])
# The other three sections' sizes in bytes, and a checksum of the index and the counts.
_TRAILER = struct.Struct("<4q")


def write_token_file(file: IO[bytes], preparation: Preparation) -> None:
    index = bytearray()
    for tokens, entries in preparation.run(_serialize):
        file.write(tokens)
        index += entries
    index_view = np.frombuffer(index, _INDEX)
    sizes = index_view["stored"].astype(np.int64) + index_view["attached"]
    index_view["start"] = np.cumsum(sizes) - sizes
    counts = json.dumps(asdict(preparation.counts)).encode()
    trailer = _TRAILER.pack(file.tell(), len(index), len(counts), zlib.crc32(counts, zlib.crc32(index)))
    file.writelines([index, counts, trailer])
    file.flush()


def _serialize(rows: list[KeptRow]) -> tuple[bytes, bytes]:
    """These rows' tokens and index entries as bytes. A worker cannot know their `start`, so it leaves that 0."""
    tokens = []
    entries = []
    for (source, row, line), parts, is_pair, is_good, attachment in rows:
        # Read as ids, four printable characters are far above any token's, so `token_ids` passes over them.
        attachment += b" " * (-len(attachment) % 4)
        of_attachment = (len(attachment) // 4, _attachment_digest(attachment))
        rating = _RATINGS[is_good]
        for number, part in enumerate(parts):
            ids, labels = (np.array(values, dtype="<i4") for values in part)
            is_target = labels != IGNORED
            if (labels != ids)[is_target].any():
                stored = np.concatenate([ids, labels])
            else:
                stored = np.where(is_target, ids, ~ids)
            if number > 0:
                parts_field = 0
            elif is_pair:
                parts_field = _PAIR
            else:
                parts_field = len(parts)
            digest = _short_digest(ids, labels)
            targets = np.count_nonzero(is_target[1:])
            largest = max(ids.max(), labels.max())
            tokens.append(stored.tobytes() + attachment)
            fields = (0, row, line, digest, len(ids), len(stored), targets, largest, source, parts_field, rating)
            entries.append(_ENTRY.pack(*fields, *of_attachment))
    return b"".join(tokens), b"".join(entries)


class TokenFile:
    def __init__(self, file: IO[bytes], path: Path, sources: Sequence[str]) -> None:
        """`sources` are the names of the files and data sets. Raises ValueError if the file is truncated or damaged."""
        self.path = path
        self.sources = sources
        mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        # A file that is shorter than a trailer is padded, and then fails the check of its size.
        trailer = bytes(mapped[-_TRAILER.size :]).rjust(_TRAILER.size, b"\1")
        tokens_end, index_size, counts_size, checksum = _TRAILER.unpack(trailer)
        index_end = tokens_end + index_size
        counts_end = index_end + counts_size
        if counts_end + _TRAILER.size != len(mapped) or zlib.crc32(mapped[tokens_end:counts_end]) != checksum:
            raise ValueError(f"{path} is damaged")
        self.tokens = np.frombuffer(mapped[:tokens_end], "<i4")
        self.index = np.frombuffer(mapped[tokens_end:index_end], _INDEX)
        self.counts = Counts(**json.loads(bytes(mapped[index_end:counts_end])))

    def token_ids(self) -> list[int]:
        """The distinct token ids in the file."""
        occurs = np.zeros(int(self.index["largest"].max(initial=0)) + 1, dtype=bool)
        for start in range(0, len(self.tokens), _TOKENS_PER_SCAN):
            stored = self.tokens[start : start + _TOKENS_PER_SCAN]
            ids = np.where(stored < 0, ~stored, stored)
            occurs[ids[ids < len(occurs)]] = True
        return np.flatnonzero(occurs).tolist()

    def read(self, at: int) -> tuple[NDArray[np.int32], NDArray[np.int32], str]:
        """An example's ids, its labels, and its place in the data for messages."""
        start, row, line, digest, length, size, _, _, source, *_ = self.index[at].item()
        stored = self.tokens[start : start + size]
        if size > length:
            ids = stored[:length].copy()
            labels = stored[length:].copy()
        else:
            ids = np.where(stored < 0, ~stored, stored)
            labels = np.where(stored < 0, IGNORED, stored)
        if _short_digest(ids, labels) != digest:
            raise self._damaged()
        return ids, labels, place_of(self.sources[source], row, line)

    def read_attachment(self, at: int) -> bytes:
        entry = self.index[at]
        start = entry["start"] + entry["stored"]
        attachment = self.tokens[start : start + entry["attached"]].tobytes()
        if _attachment_digest(attachment) != entry["attachment_digest"]:
            raise self._damaged()
        return attachment

    def _damaged(self) -> InputError:
        return InputError(f"{self.path}: the cached tokens are damaged. Remove that file, and run again.")


class Position(NamedTuple):
    """Identifies an example, even among equal ones, without holding its tokens."""

    token_file: TokenFile
    at: int


class StoredExample(Example):
    """An example that reads its tokens from the file when they are first used."""

    __slots__ = ("_at", "_token_file")

    def __init__(self, token_file: TokenFile, at: int) -> None:
        self._token_file = token_file
        self._at = at

    @property
    def position(self) -> Position:
        return Position(self._token_file, self._at)

    @property
    def rating(self) -> int:
        return int(self._token_file.index["rating"][self._at])

    @property
    def attachment(self) -> bytes:
        return self._token_file.read_attachment(self._at)

    def __getattr__(self, name: str) -> Any:
        if name not in Example.__slots__:
            raise AttributeError(name)
        for slot, value in zip(Example.__slots__, self._token_file.read(self._at), strict=True):
            try:
                object.__getattribute__(self, slot)  # the caller may have set it
            except AttributeError:
                setattr(self, slot, value)
        return getattr(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Example, (self.input_ids, self.labels, self.place)


class Rows(Sequence[Group]):
    """A selection of a token file's rows. A row is one example, a pair, or the pieces of a split conversation.

    Each access makes new examples, so that their tokens are freed when their step ends.
    """

    def __init__(self, token_file: TokenFile, firsts: NDArray[np.intp] | None = None) -> None:
        """`firsts` are the index entries of the selected rows' first examples. By default, all rows are selected."""
        self.token_file = token_file
        self.firsts = np.flatnonzero(token_file.index["parts"]) if firsts is None else firsts
        parts = token_file.index["parts"][self.firsts]
        self.is_pair = parts == _PAIR
        self.sizes = np.abs(parts).astype(np.int64)  # each row's number of examples

    def __len__(self) -> int:
        return len(self.firsts)

    @overload
    def __getitem__(self, at: int) -> Group: ...
    @overload
    def __getitem__(self, at: slice | NDArray[Any]) -> "Rows": ...
    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice | np.ndarray):
            return Rows(self.token_file, self.firsts[at])
        examples = [StoredExample(self.token_file, int(self.firsts[at]) + number) for number in range(self.sizes[at])]
        if len(examples) == 1:
            return examples[0]
        return Pair(examples) if self.is_pair[at] else SplitRow(examples)

    def __iter__(self) -> Iterator[Group]:
        return map(self.__getitem__, range(len(self)))

    @property
    def are_prompts(self) -> bool:
        """Whether they were read for GRPO. Then all of them were."""
        return bool(self.token_file.index["attached"][:1].any())

    def with_source_names(self, sources: Sequence[str]) -> "Rows":
        """The same rows, with other names for the files that they come from."""
        token_file = copy.copy(self.token_file)
        token_file.sources = sources
        return Rows(token_file, self.firsts)

    def of_examples(self, name: str) -> NDArray[np.int64]:
        """The index field of this name, for each example of each row."""
        entries = np.repeat(self.firsts - self._starts(), self.sizes) + np.arange(self.sizes.sum())
        return self.token_file.index[name][entries].astype(np.int64)

    def of_rows(self, name: str, combine: np.ufunc = np.add) -> NDArray[np.int64]:
        """The index field of this name for each row: the sum over its examples, or what `combine` makes of them."""
        return combine.reduceat(self.of_examples(name), self._starts())

    def digest(self) -> str:
        """A hash of these rows. Checkpoints store it, so the formula must never change."""
        first = self.token_file.index["digest"][self.firsts]
        others = self.of_rows("digest") - first
        optional = map(self.of_rows, ("rating", "attachment_digest"))
        columns = [first, others, *(column for column in optional if column.any())]
        return hashlib.sha256(np.stack(columns, axis=1).astype("<i8").tobytes()).hexdigest()

    def hashes(self) -> NDArray[np.int64]:
        """A hash of each row's tokens, labels, rating and attachment. Swapping a pair's sides changes it."""
        places = np.arange(self.sizes.sum()) - np.repeat(self._starts(), self.sizes)
        examples = self.of_examples("digest") + self.of_examples("rating") + 2 * self.of_examples("attachment_digest")
        return np.add.reduceat(examples * (2 * places + 1), self._starts())  # which may wrap around

    def _starts(self) -> NDArray[np.int64]:
        """Where each row's examples start in the result of `of_examples`."""
        return np.cumsum(self.sizes) - self.sizes


def _attachment_digest(attachment: bytes) -> int:
    return int(hashlib.sha256(attachment).hexdigest()[:15], 16) if attachment else 0


def _short_digest(ids: NDArray[np.int32], labels: NDArray[np.int32]) -> int:
    return int(digest_of([(ids, labels)])[:15], 16)
