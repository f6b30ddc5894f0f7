"""One tokenized row, and the batches made of them."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from engine.chat.control_tokens import IGNORED
from engine.errors import InputError

T = TypeVar("T")


class Example:
    """Token ids and labels in Hugging Face's convention: unshifted, and -100 for tokens that are not trained on."""

    __slots__ = ("input_ids", "labels", "place")

    def __init__(self, input_ids: Any, labels: Any = None, place: str = "an Example") -> None:
        self.place = place
        self.input_ids = self._as_ids("input_ids", input_ids)
        self.labels = self.input_ids if labels is None else self._as_ids("labels", labels)
        if len(self.labels) != len(self.input_ids):
            raise InputError(
                f"{place}: {len(self.input_ids)} input_ids but {len(self.labels)} labels. "
                "Give one label for each token, unshifted, with -100 for those to ignore."
            )
        if self.input_ids.min() < 0 or (self.labels[self.labels != IGNORED] < 0).any():
            raise InputError(f"{place}: a token id is negative. Only labels may be, and only -100.")

    def __len__(self) -> int:
        return len(self.input_ids)

    def __repr__(self) -> str:
        return f"Example({len(self)} tokens, {self.target_count} trained on, from {self.place})"

    @property
    def target_count(self) -> int:
        """How many tokens are trained on. The first never is, as nothing comes before it to predict it from."""
        return int(np.count_nonzero(self.labels[1:] != IGNORED))

    def check_vocabulary(self, size: int) -> None:
        largest = max(self.input_ids.max(), self.labels.max())
        if largest >= size:
            raise InputError(
                f"{self.place}: token id {largest} is beyond the model's {size} embeddings. "
                "Tokenize with this model's tokenizer, or add the token with add_tokens."
            )

    def _as_ids(self, key: str, values: Any) -> NDArray[np.int32]:
        try:
            array = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
        except ValueError:
            array = np.empty(0)
        if array.ndim != 1 or array.size == 0 or array.dtype.kind not in "iu":
            raise InputError(f"{self.place}: {key} should be a flat list of whole numbers, not empty. Fix the row.")
        ids = array.astype(np.int32)
        if (ids != array).any():
            raise InputError(
                f"{self.place}: {key} holds {array[ids != array][0]}, which is not a token id. Fix the row."
            )
        return ids


class Pair(tuple[Example, ...]):
    """A chosen and a rejected row."""


class SplitRow(tuple[Example, ...]):
    """The pieces of a split conversation (see chat/splitting.py). They share a batch, but maybe not a micro-batch."""


def last_answer(example: Example) -> tuple[list[int], list[int]]:
    """The tokens before the last run of those that are trained on, and that run. A row of plain text has no prompt."""
    trained = np.flatnonzero(example.labels != IGNORED)
    if not len(trained):
        return [], []
    end = trained[-1] + 1
    ignored = np.flatnonzero(example.labels[:end] == IGNORED)
    start = ignored[-1] + 1 if len(ignored) else 0
    return example.input_ids[:start].tolist(), example.input_ids[start:end].tolist()


def digest_of(rows: Iterable[tuple[NDArray[np.int32], NDArray[np.int32]]]) -> str:
    """A hash of these rows' ids and labels. Checkpoints store such hashes, so the formula must never change."""
    total = hashlib.sha256()
    for ids, labels in rows:
        total.update(len(ids).to_bytes(8, "little") + ids.astype("<i4").tobytes() + labels.astype("<i4").tobytes())
    return total.hexdigest()


def batches(
    examples: Sequence[T], size: int, seed: int = 0, shuffle: bool = True, epochs: int = 1
) -> Iterator[list[T]]:
    """Yield each example once per epoch, in the same order on every rank. An epoch's last batch may be short."""
    if size < 1:
        raise InputError(f"size: got {size}. A batch needs at least one row.")
    count = len(examples)
    for epoch in range(epochs):
        order = np.random.default_rng([seed, epoch]).permutation(count) if shuffle else np.arange(count)
        for start in range(0, count, size):
            yield [examples[index] for index in order[start : start + size].tolist()]
