"""Sources -> examples, in a stream. This process reads the rows, and workers render, tokenize and label them."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from engine.chat.encoder import ChatEncoder, Tokens
from engine.data.example import IGNORED
from engine.data.reading.columns import SHAPES, Columns
from engine.data.reading.folders import listing
from engine.data.reading.record import place_of
from engine.data.reading.sources import DataSource
from engine.data.tokenizing.counts import SAME_SIDES, TOO_LONG, TRUNCATED, Counts, Origin
from engine.data.tokenizing.messages import Messages
from engine.data.tokenizing.shapes import Labeller
from engine.data.tokenizing.workers import parallel_map

log = logging.getLogger(__name__)

T = TypeVar("T")

_BATCH_ROWS = 512
_BATCH_CHARACTERS = 1 << 19
_SECONDS_BETWEEN_LINES = 10


class Kept(NamedTuple):
    """What counts as one row in a batch."""

    origin: Origin
    parts: Sequence[Tokens]  # a pair's sides, or a conversation's pieces
    is_pair: bool = False


@dataclass(frozen=True)
class Recipe:
    """All that decides the tokens, beside the data and the tokenizer. Most are the keys of those names."""

    max_length: int
    objective: str
    train_on_inputs: bool
    long_rows: str
    columns: tuple[str, ...]
    max_rows: int | None
    encoding: str | None
    chat_template_kwargs: Mapping[str, Any] | None


class _Row(NamedTuple):
    origin: Origin
    place: str
    shape: str
    values: dict[str, Any]


class Preparation:
    def __init__(self, named: Sequence[Sequence[DataSource]], tokenizer: Any, recipe: Recipe) -> None:
        """`named` has the sources behind each name that the user gave."""
        self.named = named
        self.recipe = recipe
        self.counts = Counts(recipe.max_length)
        self.columns = Columns(recipe.columns, is_pretraining=recipe.objective == "pretrain")
        self.chosen_only = recipe.objective in ("sft", "pretrain")
        chat = ChatEncoder(tokenizer, recipe.chat_template_kwargs)
        self.labeller = Labeller(chat, Messages(self.columns.ours), recipe.max_length, self.chosen_only)

    def run(self, pack: Callable[[list[Kept]], T]) -> Iterator[T]:
        """The workers also `pack` each batch. `counts` is whole once all are through."""

        def work(batch: list[_Row]) -> tuple[T, Counts]:
            counts = Counts(self.recipe.max_length, rows=len(batch))
            return pack([kept for row in batch for kept in self._examples(row, counts)]), counts

        last_line = time.monotonic()
        for packed, counts in parallel_map(work, self._batches()):
            self.counts.add(counts)
            yield packed
            if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                log.info("Tokenizing: %s rows so far.", f"{self.counts.rows:,}")
                last_line = time.monotonic()
        if self.counts.rows:
            self.columns.check_all_found(self.named[0][0].name)
        self.counts.file_notes = sorted(self.columns.notes)
        if unused := [name for name, is_used in self.columns.seen.items() if not is_used]:
            self.counts.file_notes.append(f"Columns that are not used: {listing(unused)}.")
        for sources in self.named:
            for source in sources:
                source.check_unchanged()

    def _rows(self, sources: Sequence[DataSource], first: int) -> Iterator[_Row]:
        for at, source in enumerate(sources, start=first):
            for row, line, values in source.records(self.recipe.encoding, self.columns):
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
                    batch = []
                    characters = 0
            first += len(sources)
        yield batch

    def _examples(self, row: _Row, counts: Counts) -> list[Kept]:
        if blank := _blank_column(row.shape, row.values):
            counts.drop(f"had an empty {blank}", row.origin)
            return []
        encoded = self.labeller.label(row.shape, row.values, row.place)
        counts.shapes[row.shape] = counts.shapes.get(row.shape, 0) + 1
        for note in sorted(encoded.notes):
            counts.note(note, row.origin)
        if encoded.prompt_form and encoded.prompt_form not in counts.prompt_forms:
            counts.prompt_forms.append(encoded.prompt_form)
        counts.template_needs += encoded.needs.difference(counts.template_needs)
        parts = encoded.parts
        if row.shape == "text":
            return self._split_text(row.origin, parts[0][0], counts)
        if row.shape == "tokens":
            if len(parts) > 1:
                counts.note("Packed documents become rows of their own.", row.origin)
            return [kept for part in parts for kept in self._within_length(Kept(row.origin, [part]), False, counts)]
        is_pair = row.shape == "pair" and not self.chosen_only
        if len(parts) > 1 and not is_pair:
            counts.note("The chat template strips earlier reasoning, so the conversation is split.", row.origin)
        if self.recipe.train_on_inputs or self.recipe.objective == "pretrain":
            # The last piece of a conversation has all its turns, so the others need only their answers.
            whole = 0 if is_pair else len(parts) - 1
            parts = [*parts[:whole], *((ids, ids) for ids, _ in parts[whole:])]
        return self._within_length(Kept(row.origin, parts, is_pair), encoded.is_cut, counts)

    def _split_text(self, origin: Origin, ids: list[int], counts: Counts) -> list[Kept]:
        """The pieces overlap by one token, so that each token after the first is a target once."""
        most = self.recipe.max_length
        pieces = [ids[start : start + most] for start in range(0, len(ids) - 1, most - 1)]
        if not pieces:
            counts.drop("had no token to train on", origin)
        if len(pieces) > 1:
            counts.note("Long texts are split into several rows.", origin)
        return [Kept(origin, [(piece, piece)]) for piece in pieces]

    def _within_length(self, row: Kept, is_cut: bool, counts: Counts) -> list[Kept]:
        most = self.recipe.max_length
        is_cut = is_cut or any(len(ids) > most for ids, _ in row.parts)
        cut = [(ids[:most], labels[:most]) for ids, labels in row.parts] if is_cut else row.parts
        useful = [part for part in cut if _has_target(part[1])]
        if not all(_has_target(labels) for _, labels in row.parts):
            counts.drop("had no token to train on", row.origin)
        elif is_cut and self.recipe.long_rows == "drop":
            counts.drop(TOO_LONG, row.origin)
        elif len(useful) < (2 if row.is_pair else 1):
            counts.drop(TRUNCATED, row.origin)
        elif row.is_pair and useful[0] == useful[1]:
            counts.drop(SAME_SIDES, row.origin)
        else:
            counts.cut += 1 if is_cut else 0
            return [row._replace(parts=useful)]
        return []


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _blank_column(shape: str, row: dict[str, Any]) -> str | None:
    """Alpaca's rows may have an input in place of the instruction, and a completion may follow nothing."""
    excused = ("prompt",) if _is_blank(row.get("input")) else ("prompt", "instruction")
    return next((name for name in SHAPES[shape][0] if _is_blank(row[name]) and name not in excused), None)


def _has_target(labels: list[int]) -> bool:
    """The first token has nothing before it to be predicted from."""
    return len(labels) > 1 and (labels[-1] != IGNORED or any(label != IGNORED for label in reversed(labels[1:])))
