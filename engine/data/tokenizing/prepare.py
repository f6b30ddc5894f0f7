"""Streams rows from their sources to examples. This process reads them, and workers tokenize and truncate them."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from engine.chat.encoder import ChatEncoder, Tokens
from engine.data.example import IGNORED
from engine.data.reading.cells import is_blank
from engine.data.reading.columns import RATING, SHAPES, Columns
from engine.data.reading.folders import listing
from engine.data.reading.record import place_of
from engine.data.reading.sources import DataSource
from engine.data.tokenizing.counts import SAME_SIDES, TOO_LONG, TRUNCATED, Counts, Origin
from engine.data.tokenizing.messages import MessageParser
from engine.data.tokenizing.shapes import RowTokenizer
from engine.data.tokenizing.workers import parallel_map
from engine.errors import InputError

log = logging.getLogger(__name__)

T = TypeVar("T")

_BATCH_ROWS = 512
_BATCH_CHARACTERS = 1 << 19
_SECONDS_BETWEEN_LOGS = 10


class KeptRow(NamedTuple):
    """A tokenized row that will be trained on. It counts as one row of a batch, however many parts it has."""

    origin: Origin
    parts: Sequence[Tokens]  # one example, a pair's two sides, or a split conversation's pieces
    is_pair: bool = False
    is_good: bool | None = None  # its label, under KTO
    attachment: bytes = b""  # JSON in ASCII, under GRPO


@dataclass(frozen=True)
class Recipe:
    """The settings that affect the tokens. They are named as in the config, and are part of the cache's key."""

    max_length: int
    objective: str
    train_on_inputs: bool
    long_rows: str
    columns: tuple[str, ...]
    max_rows: int | None
    encoding: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    system_prompt: str | None
    prompt_format: str | None
    answer_format: str | None
    max_new_tokens: int

    @property
    def reads_prompts(self) -> bool:
        """Whether rows are prompts alone, which the model answers in training."""
        return self.objective == "grpo"

    def make_columns(self) -> Columns:
        is_pretraining = self.objective == "pretrain"
        return Columns(self.columns, is_pretraining, self.prompt_format, self.answer_format, self.objective == "kto")


class SourceRow(NamedTuple):
    origin: Origin
    place: str
    shape: str
    values: dict[str, Any]  # under the standard names
    cells: dict[str, Any]  # under the file's own; empty if the rows have answers, since nothing reads them then


class Preparation:
    needs_answers = True

    def __init__(self, source_lists: Sequence[Sequence[DataSource]], tokenizer: Any, recipe: Recipe) -> None:
        """`source_lists` has a list of sources for each name that the user gave. `max_rows` applies to each list."""
        self.source_lists = source_lists
        self.recipe = recipe
        self.counts = Counts(recipe.max_length)
        self.columns = recipe.make_columns()
        self.chosen_only = recipe.objective in ("sft", "pretrain")
        chat = ChatEncoder(tokenizer, recipe.chat_template_kwargs)
        parser = MessageParser(self.columns.renamed, recipe.system_prompt)
        aligns_sides = recipe.objective not in ("orpo", "simpo", "kto")  # TRL tokenizes each side alone for these
        self.row_tokenizer = RowTokenizer(chat, parser, recipe.max_length, self.chosen_only, aligns_sides)

    def run(self, pack: Callable[[list[KeptRow]], T]) -> Iterator[T]:
        """Yield `pack(rows)` for each batch of rows, computed in the workers. `counts` is complete after the last."""

        def work(batch: list[SourceRow]) -> tuple[T, Counts]:
            counts = Counts(self.recipe.max_length, rows=len(batch))
            return pack([kept for row in batch for kept in self.examples_of(row, counts)]), counts

        last_log = time.monotonic()
        for packed, counts in parallel_map(work, self._batches()):
            self.counts.add(counts)
            yield packed
            if time.monotonic() - last_log > _SECONDS_BETWEEN_LOGS:
                log.info("Tokenizing: %s rows so far.", f"{self.counts.rows:,}")
                last_log = time.monotonic()
        if self.counts.rows:
            self.columns.check_all_found(self.source_lists[0][0].name, self.needs_answers)
        self.counts.file_notes = sorted(self.columns.notes)
        unused = [name for name, is_used in self.columns.seen.items() if not is_used]
        if unused and self.needs_answers:  # reward functions get all columns
            self.counts.file_notes.append(f"Columns that are not used: {listing(unused)}.")
        for sources in self.source_lists:
            for source in sources:
                source.check_unchanged()

    def shape_of(self, cells: dict[str, Any], place: str) -> tuple[str, dict[str, Any]]:
        return self.columns.shape_of(cells, place)

    def _rows(self, sources: Sequence[DataSource], first_source: int) -> Iterator[SourceRow]:
        for source_number, source in enumerate(sources, start=first_source):
            for row, line, cells in source.records(self.recipe.encoding, self.columns):
                if not all(map(is_blank, cells.values())):
                    place = place_of(source.name, row, line)
                    shape, values = self.shape_of(cells, place)
                    yield SourceRow(
                        (source_number, row, line), place, shape, values, {} if self.needs_answers else cells
                    )

    def _batches(self) -> Iterator[list[SourceRow]]:
        batch: list[SourceRow] = []
        characters = 0
        first_source = 0
        for sources in self.source_lists:
            for row in islice(self._rows(sources, first_source), self.recipe.max_rows):
                batch.append(row)
                characters += len(str(row.cells or row.values))
                if len(batch) == _BATCH_ROWS or characters > _BATCH_CHARACTERS:
                    yield batch
                    batch = []
                    characters = 0
            first_source += len(sources)
        yield batch

    def examples_of(self, row: SourceRow, counts: Counts) -> list[KeptRow]:
        """Tokenize one row of the data. It may be dropped, or become several rows."""
        if blank := _blank_column(row.shape, row.values):
            if row_format := self.columns.formats.get(blank):
                blank = " and ".join(row_format.names)
            counts.drop(f"had an empty {blank}", row.origin)
            return []
        encoded = self.row_tokenizer.tokenize(row.shape, row.values, row.place)
        counts.shapes[row.shape] = counts.shapes.get(row.shape, 0) + 1
        for note in sorted(encoded.notes):
            counts.note(note, row.origin)
        if self.recipe.system_prompt and row.shape in ("text", "tokens"):
            counts.note("system_prompt is not added to rows of text or of tokens.", row.origin)
        if self.recipe.system_prompt and not is_blank(row.values.get("system")):
            counts.note("The system column overrides system_prompt.", row.origin)
        if encoded.prompt_form and encoded.prompt_form not in counts.prompt_forms:
            counts.prompt_forms.append(encoded.prompt_form)
        counts.template_needs += encoded.needs.difference(counts.template_needs)
        parts = encoded.parts
        is_good = row.values.get(RATING)
        if row.shape == "text":
            return self._split_text(row.origin, parts[0][0], counts)
        if row.shape == "tokens":
            if len(parts) > 1:
                counts.note("Packed documents become rows of their own.", row.origin)
            documents = [KeptRow(row.origin, [part], is_good=is_good) for part in parts]
            return [kept for document in documents for kept in self._within_length(document, False, row.place, counts)]
        is_pair = row.shape == "pair" and not self.chosen_only
        if len(parts) > 1 and not is_pair:
            counts.note("The chat template strips earlier reasoning, so the conversation is split.", row.origin)
        if self.recipe.train_on_inputs or self.recipe.objective == "pretrain":
            # The last piece of a conversation has all its turns, so the others need only their answers.
            unchanged = 0 if is_pair else len(parts) - 1
            parts = [*parts[:unchanged], *((ids, ids) for ids, _ in parts[unchanged:])]
        return self._within_length(KeptRow(row.origin, parts, is_pair, is_good), encoded.is_cut, row.place, counts)

    def _split_text(self, origin: Origin, ids: list[int], counts: Counts) -> list[KeptRow]:
        """Cut a text into windows. They overlap by one token, so that each token but the first is trained on once."""
        max_length = self.recipe.max_length
        windows = [ids[start : start + max_length] for start in range(0, len(ids) - 1, max_length - 1)]
        if not windows:
            counts.drop("had no token to train on", origin)
        if len(windows) > 1:
            counts.note("Long texts are split into several rows.", origin)
        return [KeptRow(origin, [(window, window)]) for window in windows]

    def _within_length(self, row: KeptRow, is_cut: bool, place: str, counts: Counts) -> list[KeptRow]:
        """The row truncated to max_length, or nothing if it is dropped. With `is_cut`, it has lost turns already."""
        max_length = self.recipe.max_length
        is_cut = is_cut or any(len(ids) > max_length for ids, _ in row.parts)
        cut = [(ids[:max_length], labels[:max_length]) for ids, labels in row.parts] if is_cut else row.parts
        with_targets = [part for part in cut if _has_target(part[1])]
        if not all(_has_target(labels) for _, labels in row.parts):
            counts.drop("had no token to train on", row.origin)
        elif is_cut and self.recipe.long_rows != "cut":
            self._drop_long(TOO_LONG, place, row.origin, counts)
        elif len(with_targets) < (2 if row.is_pair else 1):
            counts.drop(TRUNCATED, row.origin)
        elif row.is_pair and with_targets[0] == with_targets[1]:
            counts.drop(SAME_SIDES, row.origin)
        else:
            if is_cut:
                counts.cut += 1
            return [row._replace(parts=with_targets)]
        return []

    def _drop_long(self, reason: str, place: str, origin: Origin, counts: Counts) -> None:
        if self.recipe.long_rows == "refuse":
            raise InputError(
                f"{place}: it does not fit max_length {self.recipe.max_length}, and long_rows is refuse. Raise "
                "max_length, or set long_rows: drop."
            )
        counts.drop(reason, origin)


def _blank_column(shape: str, row: dict[str, Any]) -> str | None:
    """The first required column that is empty. A prompt may be empty, and so may an instruction that has an input."""
    may_be_blank = ("prompt",) if is_blank(row.get("input")) else ("prompt", "instruction")
    return next((name for name in SHAPES[shape].required if is_blank(row[name]) and name not in may_be_blank), None)


def _has_target(labels: list[int]) -> bool:
    """Whether any token is trained on. The first never is, as nothing comes before it to predict it from."""
    return len(labels) > 1 and (labels[-1] != IGNORED or any(label != IGNORED for label in reversed(labels[1:])))
