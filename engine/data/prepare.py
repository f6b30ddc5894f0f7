"""Sources -> examples, in a stream. This process reads the rows, and workers render, tokenize and label them."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from engine.data.chat import ChatEncoder, Labelled
from engine.data.columns import SHAPES, Columns
from engine.data.counts import TRUNCATED, Counts, Origin
from engine.data.example import IGNORED
from engine.data.messages import Messages
from engine.data.record import place_of
from engine.data.shapes import Labeller
from engine.data.sources import Source
from engine.data.workers import parallel_map

log = logging.getLogger(__name__)

T = TypeVar("T")

_BATCH_ROWS, _BATCH_CHARACTERS = 512, 1 << 19
_SECONDS_BETWEEN_LINES = 10

Kept = list[tuple[Origin, Sequence[Labelled]]]  # each a row, a pair, or a piece of a text


@dataclass(frozen=True)
class Recipe:
    """All that decides the tokens, beside the data and the tokenizer."""

    max_length: int
    label_all: bool = False
    columns: tuple[str, ...] = ()
    max_rows: int | None = None


class _Row(NamedTuple):
    origin: Origin
    place: str
    shape: str
    values: dict[str, Any]


class Preparation:
    def __init__(self, named: Sequence[Sequence[Source]], tokenizer: Any, recipe: Recipe) -> None:
        """`named` has the sources behind each name that the user gave."""
        self.named, self.recipe, self.counts = named, recipe, Counts(recipe.max_length)
        self.chat, self.columns = ChatEncoder(tokenizer), Columns(recipe.columns)
        self.labeller = Labeller(self.chat, Messages(self.columns.ours))

    def run(self, pack: Callable[[Kept], T]) -> Iterator[T]:
        """The workers also `pack` each batch. `counts` is whole once all are through."""

        def work(batch: list[_Row]) -> tuple[T, Counts]:
            counts = Counts(self.recipe.max_length, rows=len(batch))
            kept = [(row.origin, sides) for row in batch for sides in self._examples(row, counts)]
            counts.notes += self.chat.template.notes
            return pack(kept), counts

        last_line = time.monotonic()
        for packed, counts in parallel_map(work, self._batches()):
            self.counts.add(counts)
            yield packed
            if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                log.info("Tokenizing: %s rows so far.", f"{self.counts.rows:,}")
                last_line = time.monotonic()
        if self.counts.rows:
            self.columns.check_all_found(self.named[0][0].name)
        self.counts.unused_columns = [name for name, is_used in self.columns.seen.items() if not is_used]

    def _rows(self, sources: Sequence[Source], first: int) -> Iterator[_Row]:
        for at, source in enumerate(sources, start=first):
            for row, line, values in source.records(self.columns):
                if not all(map(_is_blank, values.values())):
                    place = place_of(source.name, row, line)
                    yield _Row((at, row, line), place, *self.columns.shape_of(values, place))

    def _batches(self) -> Iterator[list[_Row]]:
        batch: list[_Row] = []
        characters = first = 0
        for sources in self.named:
            for row in islice(self._rows(sources, first), self.recipe.max_rows):
                batch.append(row)
                characters += len(str(row.values))
                if len(batch) == _BATCH_ROWS or characters > _BATCH_CHARACTERS:
                    yield batch
                    batch, characters = [], 0
            first += len(sources)
        yield batch

    def _examples(self, row: _Row, counts: Counts) -> list[Sequence[Labelled]]:
        if blank := _blank_column(row.shape, row.values):
            counts.drop(f"had an empty {blank}", row.origin)
            return []
        (sides, is_chat), most = self.labeller.label(row.shape, row.values, row.place), self.recipe.max_length
        counts.shapes[row.shape] = counts.shapes.get(row.shape, 0) + 1
        if is_chat:
            counts.uses_template = True
            used = (self.chat.control_tokens.intersection(ids) for ids, _ in sides)
            counts.template_tokens = sorted(set(counts.template_tokens).union(*used))
        if self.recipe.label_all and row.shape != "tokens":
            sides = [(ids, ids) for ids, _ in sides]
        if not all(_has_target(labels) for _, labels in sides):
            counts.drop("had no labelled token", row.origin)
            return []
        if all(len(ids) <= most for ids, _ in sides):
            return [sides]
        if row.shape == "text":
            ids, counts.split = sides[0][0], counts.split + 1
            # Pieces overlap by one token, so that each token after the first is a target once.
            return [[(piece := ids[start : start + most], piece)] for start in range(0, len(ids) - 1, most - 1)]
        sides = [(ids[:most], labels[:most]) for ids, labels in sides]
        if not all(_has_target(labels) for _, labels in sides):
            counts.drop(TRUNCATED, row.origin)
            return []
        counts.cut += 1
        return [sides]


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _blank_column(shape: str, row: dict[str, Any]) -> str | None:
    """Alpaca's rows may have an input in place of the instruction, and a completion may follow nothing."""
    excused = ("prompt",) if _is_blank(row.get("input")) else ("prompt", "instruction")
    return next((name for name in SHAPES[shape][0] if _is_blank(row[name]) and name not in excused), None)


def _has_target(labels: list[int]) -> bool:
    """The first token has nothing before it to be predicted from."""
    return len(labels) > 1 and (labels[-1] != IGNORED or any(label != IGNORED for label in reversed(labels[1:])))
